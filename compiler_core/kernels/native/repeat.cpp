// Runs a compiled update many times without returning to Python.
#include <cstdint>
#include <cstring>
#include <vector>

// Tensors are opaque handles of torch's C interface, whose functions the caller looks up.
using Handle = void*;
struct Functions {
  void (*update)(Handle* inputs, Handle* outputs);  // takes over its inputs
  int32_t (*duplicate)(Handle tensor, Handle* copy);
  int32_t (*address)(Handle tensor, void** data);
  int32_t (*release)(Handle tensor);
};

// An input that is given the next `bytes` of `source` before each update.
struct Refill {
  char* target;
  const char* source;
  int64_t bytes;
};

// Each update returns a row of `width` numbers, the last of which says whether it was applied.
// Returns how many were applied before one was not, or threw: the caller runs that one by itself.
extern "C" int repeat(const Functions* torch, const Handle* inputs, int64_t input_count,
                      const Refill* refills, int64_t refill_count, double* rows, int64_t width,
                      int64_t count) {
  std::vector<Handle> copies(input_count);
  for (int64_t done = 0; done < count; ++done) {
    for (const Refill* refill = refills; refill != refills + refill_count; ++refill)
      std::memcpy(refill->target, refill->source + done * refill->bytes, refill->bytes);
    for (int64_t i = 0; i < input_count; ++i) torch->duplicate(inputs[i], &copies[i]);
    Handle output;
    try {
      torch->update(copies.data(), &output);
    } catch (...) {
      return done;
    }
    void* numbers;
    torch->address(output, &numbers);
    std::memcpy(rows + done * width, numbers, width * sizeof(double));
    torch->release(output);
    if (rows[(done + 1) * width - 1] == 0) return done;
  }
  return count;
}
