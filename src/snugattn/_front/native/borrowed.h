// Repeats a `Shortcut` of `_front/shortcuts.py`: one call of a fused kernel of PyTorch's, with that kernel's own node.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/function.h>

#include "bridge.h"
#include "script.h"

namespace snugattn {

class Borrowed {
 public:
  // Reads a `BorrowedCall`, of `__init__.py`.
  explicit Borrowed(pybind11::handle call)
      : kernel(c10::Dispatcher::singleton().findSchemaOrThrow(call.attr("operator").cast<std::string>().c_str(), "")),
        prepare_table(call.attr("prepare_table")),
        before_backward(call.attr("before_backward")),
        saved_tensor_hooks(call.attr("saved_tensor_hooks")),
        strides(call.attr("strides").cast<std::vector<int64_t>>()) {
    for (auto argument : call.attr("arguments")) {
      PyObject* object = argument.ptr();
      arguments.push_back(argument.is_none()          ? c10::IValue()
                          : THPVariable_Check(object) ? c10::IValue(THPVariable_Unpack(object))
                          : PyBool_Check(object)      ? c10::IValue(object == Py_True)
                                                      : c10::IValue(argument.cast<double>()));
    }
    kernel.schema().checkAndNormalizeInputs(arguments, {{"scale", call.attr("scale").cast<double>()}});
    if (arguments[TABLE].isTensor()) table_shape = arguments[TABLE].toTensor().sizes().vec();
    for (auto& argument : arguments) {
      if (argument.isTensor()) argument = c10::IValue();
    }
  }

  // The output, or no tensor if Python must serve this call after all. `owner` owns this object.
  at::Tensor serve(const at::Tensor& owner, const at::Tensor* const* operands, const at::Tensor* table) const {
    const bool trains = !before_backward.is_none();
    if (trains && !saved_tensor_hooks(false).is_none()) return {};
    torch::jit::Stack stack = arguments;
    for (int index = 0; index < TABLE; ++index) stack[index] = *operands[index];
    if (table) {
      const auto prepared = in_python([&] { return prepare_table(*table).cast<at::Tensor>(); });
      stack[TABLE] = prepared.sizes() == at::IntArrayRef(table_shape) ? prepared : prepared.expand(table_shape);
    }
    pybind11::gil_scoped_release no_gil;
    kernel.callBoxed(stack);
    at::Tensor output = std::move(stack[0]).toTensor();
    if (trains) output.grad_fn()->add_pre_hook(std::make_unique<Hook>(owner));
    if (strides.empty()) return output;
    return Script::allocate(output.sizes(), strides, output.scalar_type(), output).copy_(output);
  }

 private:
  static constexpr int TABLE = 3;  // its place among the arguments, after the operands

  struct Hook : torch::autograd::FunctionPreHook {
    explicit Hook(at::Tensor owner) : owner(std::move(owner)) {}

    variable_list operator()(const variable_list& incoming) override {
      variable_list found = incoming;
      if (found[0].defined()) found[0] = owned_by<Borrowed>(owner)->gradient_for_node(found[0]);
      return found;
    }

    // Compiled autograd traces the node without this hook, as it does without Python's. Older releases lack the const.
    void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const {}
    void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) {}

    at::Tensor owner;
  };

  // Asks Python's hook, unless that has already let a dO with these strides through an ordinary backward.
  at::Tensor gradient_for_node(const at::Tensor& d_output) {
    const bool is_ordinary = is_ordinary_backward() && is_plain(d_output, d_output.device()) && is_aligned(d_output);
    if (std::lock_guard lock(mutex); is_ordinary && d_output.strides() == at::IntArrayRef(usual_strides))
      return d_output;
    return in_python([&] {
      const Object changed = before_backward(pybind11::make_tuple(d_output));
      if (!changed.is_none()) return changed.cast<pybind11::tuple>()[0].cast<at::Tensor>();
      if (std::lock_guard lock(mutex); is_ordinary) usual_strides = d_output.strides().vec();
      return d_output;
    });
  }

  c10::OperatorHandle kernel;
  Object prepare_table, before_backward, saved_tensor_hooks;
  std::vector<int64_t> strides, table_shape, usual_strides;
  torch::jit::Stack arguments;  // with None in place of each tensor
  static inline std::mutex mutex;
};

}  // namespace snugattn
