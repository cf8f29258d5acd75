// Repeats an eager call that Python has served before, with no Python in its look-up, its launches or its backward.
//
// It decides nothing. A call is found by a fingerprint of its arguments and of PyTorch's settings, and then does what
// `remember` was told that Python did. Whatever is not found, or is out of the ordinary in backward, goes to Python.
#include <Python.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <bit>
#include <unordered_map>

#include "borrowed.h"
#include "bridge.h"
#include "script.h"

namespace snugattn {

using Fingerprint = c10::SmallVector<int64_t, 112>;
using torch::autograd::AutogradContext;

constexpr size_t MOST_ENTRIES = 4096;
constexpr int GIVEN = 11;  // a call's tensors, of which all but the first three may be absent
constexpr Place PLACE_OF_GIVEN[GIVEN] = {QUERY,   KEY,     VALUE,     MASK,  BIAS,     SEQUENCES,
                                         LENGTHS, NEW_KEY, NEW_VALUE, PAGES, Q_OFFSETS};
constexpr int GIVEN_NEW_KEY = 7;
static_assert(PLACE_OF_GIVEN[GIVEN_NEW_KEY] == NEW_KEY && PLACE_OF_GIVEN[GIVEN_NEW_KEY + 1] == NEW_VALUE);

// What Python made of one of the given tensors: a view of it with four axes, or a copy of that view.
struct Preparation {
  bool is_copy;
  std::vector<int64_t> shape, strides;
  at::ScalarType dtype;
};

struct Entry {
  Fingerprint fingerprint;
  Object settings, planned, backend;
  at::Tensor borrowed;  // the owner of a `Borrowed`, if that serves the call in place of all that follows
  std::array<Preparation, GIVEN> preparations;
  Script forward, backward;
  std::vector<int64_t> stock_strides;  // of PyTorch's output, if the drop-in function must copy ours
  void* context;                       // the GPU's primary context, in which the kernels are loaded
  bool trains, draws_seed;
  int64_t determinism;
};

const Entry& entry_in(const at::Tensor& owner) { return *owned_by<Entry>(owner); }

// These are never destroyed, since Python may have shut down by then.
auto& entries = *new std::unordered_map<size_t, at::Tensor>;
struct Callbacks {
  Object count, allows_tf32, after_failure, gradients;
}& python = *new Callbacks;

void after_failure(int status, bool may_retry) {
  in_python([&] { python.after_failure(status, may_retry); });
}

int64_t determinism() {
  return at::globalContext().deterministicAlgorithms() + 2 * at::globalContext().deterministicAlgorithmsWarnOnly();
}

// Finds the current stream. False under a green context, whose kernels Python loads.
bool find_stream(const Entry& entry, const at::Tensor& query, void** stream) {
  void* context = nullptr;
  driver.get_context(&context);
  if (!context && !driver.set_context(entry.context)) context = entry.context;  // as in autograd's threads
  return context == entry.context && !driver.current_stream(query.device().index(), stream);
}

// The seed that `seeds.draw_on_host` would give.
at::Tensor draw_seed(at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  std::unique_lock lock(generator.mutex());
  const uint64_t key = generator.current_seed(), counter = generator.get_offset() / 4;
  generator.set_offset(4 * counter + 4);
  lock.unlock();
  at::Tensor seed = at::detail::empty_cpu({2}, at::kInt);
  for (uint32_t thread : {0, 1}) {
    uint32_t a = counter, b = counter >> 32, c = thread, d = 0, low = key, high = key >> 32;
    for (int turn = 0; turn < 10; ++turn, low += 0x9E3779B9, high += 0xBB67AE85) {
      const uint64_t of_a = uint64_t{0xD2511F53} * a, of_c = uint64_t{0xCD9E8D57} * c;
      a = of_c >> 32 ^ b ^ low, b = of_c, c = of_a >> 32 ^ d ^ high, d = of_a;
    }
    seed.mutable_data_ptr<int32_t>()[thread] = (uint64_t{a} << 32 | b) % UINT32_MAX + INT32_MIN;
  }
  return seed;
}

// Whether backward is an ordinary one, whose masks have come back as the script expects them.
bool suits_script(const Entry& entry, const Tensors& tensors) {
  if (!is_ordinary_backward()) return false;
  for (int place = 0; place <= D_OUTPUT; ++place) {
    const at::Device device = place == SEED ? at::Device(at::kCPU) : tensors[D_OUTPUT].device();
    if (tensors[place].defined() && !is_plain(tensors[place], device)) return false;
  }
  for (int index : {3, 4}) {
    const at::Tensor& table = tensors[PLACE_OF_GIVEN[index]];
    if (table.defined() && (table.strides() != at::IntArrayRef(entry.preparations[index].strides) || !is_aligned(table)))
      return false;
  }
  return determinism() == entry.determinism && (!tensors[SEED].defined() || tensors[SEED].is_contiguous());
}

struct Forward {
  const at::Tensor &owner, &kept;
  Tensors& tensors;
  void* stream;
};

struct Attention : torch::autograd::Function<Attention> {
  // The query, key, value and bias are arguments only so that autograd sees them.
  using Input = const at::Tensor&;
  static at::Tensor forward(AutogradContext* ctx, Input, Input, Input, const std::optional<at::Tensor>&,
                            Forward* call) {
    Tensors tensors = call->tensors;  // the script may put copies in the operands' places
    entry_in(call->owner).forward.run(tensors, call->stream, owned_by<Kept>(call->kept));
    variable_list saved(call->tensors.begin(), call->tensors.begin() + SAVED);
    saved[OUTPUT] = tensors[OUTPUT], saved[STATISTICS] = tensors[STATISTICS];
    ctx->save_for_backward(std::move(saved));
    ctx->saved_data["entry"] = call->owner;
    if (call->kept.defined()) ctx->saved_data["kept"] = call->kept;
    return tensors[OUTPUT];
  }

  static variable_list backward(AutogradContext* ctx, variable_list incoming) {
    const Entry& entry = entry_in(ctx->saved_data["entry"].toTensor());
    variable_list saved = ctx->get_saved_variables();
    Tensors tensors;
    std::copy(saved.begin(), saved.end(), tensors.begin());
    tensors[D_OUTPUT] = incoming[0];
    if (suits_script(entry, tensors)) {
      c10::DeviceGuard guard(incoming[0].device());
      if (void* stream; find_stream(entry, incoming[0], &stream)) {
        const auto kept = ctx->saved_data.find("kept");
        entry.backward.run(tensors, stream,
                           kept == ctx->saved_data.end() ? nullptr : owned_by<Kept>(kept->second.toTensor()));
        return {tensors[D_QUERY], tensors[D_KEY], tensors[D_VALUE], tensors[D_BIAS], {}};
      }
    }
    return in_python([&] {
      variable_list gradients;
      for (auto gradient : python.gradients(entry.planned, saved, incoming[0])) {
        gradients.push_back(gradient.is_none() ? at::Tensor() : THPVariable_Unpack(gradient.ptr()));
      }
      gradients.emplace_back();
      return gradients;
    });
  }
};

// Reads a call's arguments: the given tensors, or None for each; any hashable settings; and the mask's cache or None.
struct Call {
  const at::Tensor* given[GIVEN] = {};
  PyObject *settings, *cache;
  Fingerprint fingerprint;
  size_t hash;

  // Whether the call appends to memory that holds its query, new keys or new values.
  bool overwrites_operands() const {
    if (!given[GIVEN_NEW_KEY]) return false;
    for (const at::Tensor* operand : {given[0], given[GIVEN_NEW_KEY], given[GIVEN_NEW_KEY + 1]}) {
      if (operand && (share_memory(*operand, *given[1]) || share_memory(*operand, *given[2]))) return true;
    }
    return false;
  }

  // False if it is no call that could be remembered.
  bool read(PyObject* const* arguments) {
    for (int index = 0; index < GIVEN; ++index) {
      if (arguments[index] == Py_None && index >= 3) {
        fingerprint.push_back(-1);
        continue;
      }
      if (!THPVariable_CheckExact(arguments[index])) return false;
      const at::Tensor& x = *(given[index] = &THPVariable_Unpack(arguments[index]));
      if (!is_plain(x, given[0]->device()) || !x.has_storage()) return false;
      fingerprint.append({x.dim(), static_cast<int64_t>(x.scalar_type()), x.requires_grad() + 2 * is_aligned(x)});
      fingerprint.append(x.sizes().begin(), x.sizes().end());
      fingerprint.append(x.strides().begin(), x.strides().end());
    }
    if (overwrites_operands()) return false;  // Python copies them
    // These sets of dispatch keys show autocast, inference mode, dispatch modes, tracers and transforms.
    auto keys = c10::impl::tls_local_dispatch_key_set();
    const at::Device device = given[0]->device();
    auto& context = at::globalContext();
    int64_t switches = context.userEnabledFlashSDP() + 2 * context.userEnabledMemEfficientSDP() +
                       4 * context.userEnabledCuDNNSDP() + 8 * context.userEnabledMathSDP();
    for (auto backend : context.sDPPriorityOrder()) switches = 8 * switches + static_cast<int64_t>(backend);
    const bool tf32 = given[0]->scalar_type() == at::kFloat && python.allows_tf32().is(pybind11::handle(Py_True));
    const Py_hash_t of_settings = PyObject_Hash(settings = arguments[GIVEN]);
    if (of_settings == -1) return PyErr_Clear(), false;
    fingerprint.push_back((cache = arguments[GIVEN + 1]) == Py_None);
    fingerprint.append({static_cast<int64_t>(keys.included_.raw_repr()),
                        static_cast<int64_t>(keys.excluded_.raw_repr()),
                        static_cast<int64_t>(at::autocast::get_autocast_dtype(device.type())), device.index(),
                        at::GradMode::is_enabled(), determinism(), switches, tf32, of_settings});
    hash = 0;
    for (int64_t number : fingerprint) hash = (hash ^ number) * 0x9E3779B97F4A7C15, hash ^= hash >> 32;
    return true;
  }
};

at::Tensor prepared(const at::Tensor& given, const Preparation& how, bool is_table) {
  if (!is_table) return given.scalar_type() == how.dtype ? given : given.to(how.dtype);  // as autocast has it
  at::Tensor view = given;
  while (view.dim() < 4) view = view.unsqueeze(0);
  for (int axis = 0; axis < 4; ++axis) {
    if (view.size(axis) != how.shape[axis]) view = view.narrow(axis, 0, 1);  // it was expanded
  }
  return how.is_copy ? Script::allocate(how.shape, how.strides, how.dtype, given).copy_(view) : view;
}

// The owner of a constant mask's `Kept`. It lies in the mask's cache, and so dies with the mask.
at::Tensor kept_in(PyObject* cache) {
  if (cache == Py_None) return {};
  if (PyObject* found = PyDict_GetItemString(cache, "native")) return THPVariable_Unpack(found);
  const at::Tensor owner = owner_of(std::make_unique<Kept>());
  pybind11::handle{cache}["native"] = pybind11::reinterpret_steal<Object>(THPVariable_Wrap(owner));
  return owner;
}

// The output, or no tensor if Python must serve this call after all.
at::Tensor serve(const at::Tensor& owner, const Call& call) {
  const Entry& entry = entry_in(owner);
  if (const Borrowed* borrowed = owned_by<Borrowed>(entry.borrowed))
    return borrowed->serve(entry.borrowed, call.given, call.given[3] ? call.given[3] : call.given[4]);
  const at::Tensor kept = kept_in(call.cache);
  pybind11::gil_scoped_release no_gil;
  const at::Tensor& query = *call.given[0];
  c10::DeviceGuard guard(query.device());
  void* stream;
  if (!find_stream(entry, query, &stream)) return {};
  if (entry.draws_seed && is_capturing(stream)) return {};  // a captured graph draws its seeds on the GPU
  Tensors tensors;
  for (int index = 0; index < GIVEN; ++index) {
    const Place place = PLACE_OF_GIVEN[index];
    if (call.given[index])
      tensors[place] = prepared(*call.given[index], entry.preparations[index], place == MASK || place == BIAS);
  }
  for (Place cache : {KEY, VALUE}) {  // autograd may have saved a cache, and must learn of the append
    if (tensors[NEW_KEY].defined() && !tensors[cache].is_inference())
      tensors[cache].unsafeGetTensorImpl()->bump_version();
  }
  if (entry.draws_seed) tensors[SEED] = draw_seed(query.device());
  at::Tensor output;
  if (entry.trains) {
    Forward forward{owner, kept, tensors, stream};
    const auto bias = tensors[BIAS].defined() ? std::optional(tensors[BIAS]) : std::nullopt;
    output = Attention::apply(tensors[QUERY], tensors[KEY], tensors[VALUE], bias, &forward);
  } else {
    entry.forward.run(tensors, stream, owned_by<Kept>(kept));
    output = std::move(tensors[OUTPUT]);
  }
  if (entry.stock_strides.empty()) return output;
  return Script::allocate(output.sizes(), entry.stock_strides, output.scalar_type(), output).copy_(output);
}

// attend(*the tensors of PLACE_OF_GIVEN, settings, the mask's cache) returns the output, or None.
PyObject* attend(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  HANDLE_TH_ERRORS
  Call call;
  if (!call.read(arguments)) Py_RETURN_NONE;
  const auto found = entries.find(call.hash);
  if (found == entries.end()) Py_RETURN_NONE;
  const at::Tensor owner = found->second;  // another thread may evict it
  const Entry& entry = entry_in(owner);
  if (entry.fingerprint != call.fingerprint || !entry.settings.equal(pybind11::handle(call.settings))) Py_RETURN_NONE;
  at::Tensor output = serve(owner, call);
  if (!output.defined()) Py_RETURN_NONE;
  python.count(entry.backend);
  return THPVariable_Wrap(std::move(output));
  END_HANDLE_TH_ERRORS
}

// Reads Python's (code, registers, sizes).
Script script_of(pybind11::tuple parts) {
  auto words = [](pybind11::handle bytes) {
    const auto* first = reinterpret_cast<const int64_t*>(PyBytes_AS_STRING(bytes.ptr()));
    return std::vector<int64_t>(first, first + PyBytes_GET_SIZE(bytes.ptr()) / sizeof(int64_t));
  };
  Script script{words(parts[0]), words(parts[1])};
  int index = FIRST_SIZE;
  for (auto size : parts[2]) {
    const bool is_float = PyFloat_Check(size.ptr());  // a kernel reads it as a float32, from the register's first half
    script.registers[index++] = is_float ? std::bit_cast<uint32_t>(size.cast<float>()) : size.cast<int64_t>();
  }
  return script;
}

void store(const Call& call, std::unique_ptr<Entry> entry) {
  entry->fingerprint = call.fingerprint;
  entry->settings = pybind11::reinterpret_borrow<Object>(call.settings);
  at::Tensor owner = owner_of(std::move(entry));
  // Freeing an entry can run Python code, and so let another thread in. The map is whole again by then.
  std::unordered_map<size_t, at::Tensor> evicted;
  if (entries.size() >= MOST_ENTRIES) evicted.swap(entries);
  std::swap(entries[call.hash], owner);
}

// remember(*attend's arguments, the tensors that the plan got, which are copies, forward, backward, stock_strides,
//          context, draws_seed, planned, backend)
PyObject* remember(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  HANDLE_TH_ERRORS
  Call call;
  if (!call.read(arguments)) Py_RETURN_NONE;
  auto more = [&](int index) { return pybind11::reinterpret_borrow<Object>(arguments[GIVEN + 2 + index]); };
  auto entry = std::make_unique<Entry>();
  const pybind11::tuple used = more(0), copies = more(1);
  for (int index = 0; index < GIVEN; ++index) {
    if (!call.given[index]) continue;
    const at::Tensor& tensor = THPVariable_Unpack(used[index].ptr());
    entry->preparations[index] = {copies[index].cast<bool>(), tensor.sizes().vec(), tensor.strides().vec(),
                                  tensor.scalar_type()};
  }
  entry->forward = script_of(more(2));
  if ((entry->trains = !more(3).is_none())) entry->backward = script_of(more(3));
  for (auto stride : more(4)) entry->stock_strides.push_back(stride.cast<int64_t>());
  entry->context = PyLong_AsVoidPtr(more(5).ptr());
  entry->draws_seed = more(6).cast<bool>();
  entry->planned = more(7), entry->backend = more(8), entry->determinism = determinism();
  store(call, std::move(entry));
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

// borrow(*attend's arguments, a `BorrowedCall`, backend)
PyObject* borrow(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  HANDLE_TH_ERRORS
  Call call;
  if (!call.read(arguments)) Py_RETURN_NONE;
  auto entry = std::make_unique<Entry>();
  entry->borrowed = owner_of(std::make_unique<Borrowed>(arguments[GIVEN + 2]));
  entry->backend = pybind11::reinterpret_borrow<Object>(arguments[GIVEN + 3]);
  store(call, std::move(entry));
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

PyObject* forget(PyObject*, PyObject* const*, Py_ssize_t) {
  std::unordered_map<size_t, at::Tensor>().swap(entries);
  Py_RETURN_NONE;
}

// configure(the addresses of `Driver`'s functions as bytes, *the `Callbacks`)
PyObject* configure(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  std::memcpy(&driver, PyBytes_AS_STRING(arguments[0]), sizeof driver);
  auto callback = [&](int index) { return pybind11::reinterpret_borrow<Object>(arguments[index]); };
  python = {callback(1), callback(2), callback(3), callback(4)};
  Py_RETURN_NONE;
}

#define FUNCTION(name) {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(name)), METH_FASTCALL, nullptr}
PyMethodDef functions[] = {FUNCTION(attend), FUNCTION(remember),  FUNCTION(borrow),
                           FUNCTION(forget), FUNCTION(configure), {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "snugattn_calls", nullptr, -1, functions};

}  // namespace snugattn

PyMODINIT_FUNC PyInit_snugattn_calls() { return PyModule_Create(&snugattn::definition); }
