// Holds Python's objects in autograd's graph, calls back into Python, and tells which calls must be left to it.
#pragma once

#include <Python.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace snugattn {

using Object = pybind11::object;
using torch::autograd::variable_list;

// A tensor that owns an object and holds its address, since compiled autograd accepts nothing else in a node.
template <typename Owned>
at::Tensor owner_of(std::unique_ptr<Owned> object) {
  auto destroy = [](void* address) {
    if (!Py_IsInitialized()) return;
    pybind11::gil_scoped_acquire gil;
    delete *static_cast<Owned**>(address);
    delete static_cast<Owned**>(address);
  };
  return at::from_blob(new Owned*(object.release()), {1}, destroy, at::TensorOptions(at::kCPU).dtype(at::kLong));
}

template <typename Owned>
Owned* owned_by(const at::Tensor& owner) {
  return owner.defined() ? *static_cast<Owned* const*>(owner.const_data_ptr()) : nullptr;
}

// Calls into Python from any thread, and turns its error into the one that PyTorch carries between threads.
template <typename Call>
auto in_python(Call call) {
  pybind11::gil_scoped_acquire gil;
  try {
    return call();
  } catch (pybind11::error_already_set& raised) {
    raised.restore();
    python_error error;
    error.persist();
    throw error;
  }
}

// Whether a tensor's memory is its value, with no tangent beside it. A hook or a transform may have made it otherwise.
inline bool is_plain(const at::Tensor& tensor, at::Device device) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet usual({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::AutogradCPU,
                                       DispatchKey::AutogradCUDA, DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA,
                                       DispatchKey::ADInplaceOrView});
  return usual.isSupersetOf(tensor.key_set()) && tensor.device() == device && !tensor._fw_grad(0).defined();
}

inline bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<intptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

inline bool share_memory(const at::Tensor& one, const at::Tensor& other) {
  const auto start = [](const at::Tensor& x) { return reinterpret_cast<uintptr_t>(x.storage().data()); };
  return start(one) < start(other) + other.storage().nbytes() && start(other) < start(one) + one.storage().nbytes();
}

// Whether the running backward is neither recorded, traced nor transformed.
inline bool is_ordinary_backward() {
  const auto included = c10::impl::tls_local_dispatch_key_set().included_;
  return !at::GradMode::is_enabled() && c10::default_included_set.isSupersetOf(included);
}

}  // namespace snugattn
