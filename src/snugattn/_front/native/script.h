// Runs a pass's allocations and launches from its script, whose format `_backends/runtime/script.py` describes.
#pragma once

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>

#include <array>
#include <map>
#include <mutex>
#include <vector>

namespace snugattn {

// The places of the tensors that a script shares with its caller. Those before D_OUTPUT are saved for backward.
// clang-format off
enum Place {
  OUTPUT, STATISTICS, QUERY, KEY, VALUE, BIAS, SEQUENCES, SEED, MASK, D_OUTPUT, D_QUERY, D_KEY, D_VALUE, D_BIAS,
  LENGTHS, NEW_KEY, NEW_VALUE, PAGES, Q_OFFSETS  // of a KV cache
};
enum Opcode {
  CONFORM, CONTIGUOUS, ALLOCATE, DROP, OFFSET, TENSOR_MAP, LAUNCH, SUM_LIKE, IF_CONSTANT, RECALL, KEEP, STRIDES, SIZE
};
// clang-format on
constexpr int SAVED = D_OUTPUT, PLACES = 28;
using Tensors = std::array<at::Tensor, PLACES>;

// The first registers hold each place's address, the seed's two words, and then the program's sizes.
constexpr int SEED_WORDS = PLACES, FIRST_SIZE = PLACES + 2;

// The functions of NVIDIA's driver that we call, by their addresses, so that no CUDA header is needed.
struct Driver {
  int (*launch)(const void* config, void* function, void** parameters, void** extra);
  int (*encode_map)(void* map, int dtype, uint32_t rank, void* address, const uint64_t* shape, const uint64_t* strides,
                    const uint32_t* box, const uint32_t* steps, int interleave, int swizzle, int promotion, int fill);
  int (*get_context)(void** context);
  int (*set_context)(void* context);
  int (*is_capturing)(void* stream, int* status);
  int (*current_stream)(int32_t ordinal, void** stream);  // PyTorch's
};
inline Driver driver;

inline bool is_capturing(void* stream) {
  int status = 0;
  return driver.is_capturing(stream, &status) || status;
}

void after_failure(int status, bool may_retry);  // throws, unless it has freed memory for another try

template <typename Call>
void call_driver(Call call) {
  for (bool first = true; int status = call(); first = false) after_failure(status, first);
}

struct LaunchConfig {  // a CUlaunchConfig
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  const void* attributes;
  uint32_t attribute_count;
};

// What scripts have derived from one constant mask. It follows the rules of `derived`, in `_core/mask_cache.py`.
class Kept {
 public:
  using Key = std::vector<int64_t>;

  at::Tensor find(const Key& key, void* stream) {
    std::lock_guard lock(mutex);
    const auto& by_stream = tensors[key];
    if (!by_stream.empty() && is_capturing(stream)) {
      static auto& in_graphs = *new std::map<const void*, at::Tensor>;
      const at::Tensor& ready = by_stream.begin()->second;
      return in_graphs[ready.const_data_ptr()] = ready;
    }
    const auto found = by_stream.find(stream);
    return found == by_stream.end() ? at::Tensor() : found->second;
  }

  void keep(const Key& key, void* stream, const at::Tensor& tensor) {
    std::lock_guard lock(mutex);
    if (!is_capturing(stream)) tensors[key].emplace(stream, tensor);
  }

 private:
  static inline std::mutex mutex;
  std::map<Key, std::map<void*, at::Tensor>> tensors;
};

struct Script {
  std::vector<int64_t> code, registers;

  // `kept` is null unless the mask is a constant.
  void run(Tensors& tensors, void* stream, Kept* kept) const {
    constexpr int MOST_MAPS = 16, MOST_PARAMETERS = 256, MOST_AXES = 5;
    alignas(128) char maps[MOST_MAPS][128];
    c10::SmallVector<int64_t, 256> r(registers.begin(), registers.end());
    auto put = [&](int64_t place, at::Tensor tensor) {
      r[place] = reinterpret_cast<int64_t>(tensor.const_data_ptr());
      tensors[place] = std::move(tensor);
    };
    for (int place = 0; place <= Q_OFFSETS; ++place) {
      if (!tensors[place].defined()) continue;
      if (place != SEED) {
        r[place] = reinterpret_cast<int64_t>(tensors[place].const_data_ptr());
      } else {  // it is on the host, and is passed by value
        for (int word : {0, 1}) r[SEED_WORDS + word] = tensors[SEED].const_data_ptr<int32_t>()[word];
      }
    }
    Kept::Key key;
    const int64_t* next = code.data();
    while (next != code.data() + code.size()) {
      const int64_t opcode = *next++, place = *next++;
      switch (opcode) {
        case CONFORM: {
          const int64_t alignment = *next++, bytes = *next++, longest_row = *next++, first = *next++;
          auto s = tensors[place].strides();
          if (s[3] != 1 || (s[0] | s[1] | s[2]) % alignment || s[2] >= longest_row || r[place] % bytes) {
            put(place, tensors[place].clone(at::MemoryFormat::Contiguous));
            s = tensors[place].strides();
          }
          std::copy_n(s.begin(), 3, &r[first]);
          break;
        }
        case CONTIGUOUS:
          put(place, tensors[place].contiguous());
          break;
        case ALLOCATE: {
          const auto dtype = static_cast<at::ScalarType>(*next++);
          const size_t axes = *next++;
          int64_t numbers[2 * MOST_AXES];
          for (size_t i = 0; i < 2 * axes; ++i) numbers[i] = r[*next++];
          put(place, allocate({numbers, axes}, {numbers + axes, axes}, dtype, tensors[QUERY]));
          break;
        }
        case SUM_LIKE: {
          const at::Tensor& model = tensors[*next++];
          put(place, tensors[place].sum_to_size(model.sizes()).to(model.scalar_type()));
          break;
        }
        case IF_CONSTANT:  // in the place of a tensor it has the register that it sets
          r[place] = kept ? r[*next] : 0;
          ++next;
          break;
        case RECALL: {
          const int64_t wanted = r[*next++], count = *next++, *numbers = next, skipped = next[count];
          next += count + 1 + (wanted ? 0 : skipped);
          if (!wanted || !kept) break;
          key.assign(numbers, numbers + count);
          for (int64_t& number : key) number = r[number];
          if (at::Tensor found = kept->find(key, stream); found.defined())
            put(place, std::move(found)), next += skipped;
          break;
        }
        case KEEP:
          if (kept) kept->keep(key, stream, tensors[place]);
          break;
        case STRIDES:
          std::copy_n(tensors[place].strides().begin(), tensors[place].dim(), &r[*next++]);
          break;
        case SIZE:
          r[next[1]] = tensors[place].size(next[0]);
          next += 2;
          break;
        case DROP:
          tensors[place].reset();
          break;
        case OFFSET:
          r[next[0]] = r[place] + sizeof(float) * r[next[1]];
          next += 2;
          break;
        case TENSOR_MAP: {
          const int64_t map = *next++, dtype = *next++, bytes = *next++, swizzle = *next++, promotion = *next++;
          const int64_t axes = *next++;
          uint64_t shape[MOST_AXES], strides[MOST_AXES];
          uint32_t box[MOST_AXES], steps[MOST_AXES];
          for (int axis = 0; axis < axes; ++axis, next += 3) {
            shape[axis] = r[next[0]], strides[axis] = r[next[1]] * bytes, box[axis] = next[2], steps[axis] = 1;
          }
          void* address = reinterpret_cast<void*>(r[place]);
          call_driver([&] {
            return driver.encode_map(maps[map], dtype, axes, address, shape, strides + 1, box, steps, 0, swizzle,
                                     promotion, 0);
          });
          break;
        }
        case LAUNCH: {  // in the place of a tensor it has the register of its CTAs
          const uint32_t ctas = r[place], threads = *next++, shared_bytes = *next++, attribute_count = *next++;
          const void* attributes = reinterpret_cast<void*>(*next++);
          void* function = reinterpret_cast<void*>(*next++);
          void* parameters[MOST_PARAMETERS];
          for (int64_t i = 0, count = *next++; i < count; ++i, ++next) {
            parameters[i] = *next < 0 ? static_cast<void*>(maps[~*next]) : &r[*next];
          }
          const LaunchConfig config{{ctas, 1, 1}, {threads, 1, 1}, shared_bytes, stream, attributes, attribute_count};
          call_driver([&] { return driver.launch(&config, function, parameters, nullptr); });
          break;
        }
      }
    }
  }

  static at::Tensor allocate(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype,
                             const at::Tensor& like) {
    // In deterministic mode PyTorch promises to fill new memory, which only its dispatcher does.
    if (!like.is_cuda() || at::globalContext().deterministicAlgorithms()) {
      return at::empty_strided(shape, strides, like.options().dtype(dtype));
    }
    auto* allocator = at::detail::getCUDAHooks().getCUDADeviceAllocator();
    return at::detail::empty_strided_generic(shape, strides, allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                             dtype);
  }
};

}  // namespace snugattn
