// Lets a tensor take the place of a freed one of its size. torch asks for aligned memory, and for
// that glibc looks for a larger hole. So a deep model leaves holes in each block that nothing fills.
#include <c10/core/CPUAllocator.h>
#include <malloc.h>

#include <cstdint>
#include <cstdlib>

namespace {

constexpr size_t kLeast = 1 << 16, kAlignment = 64;

// Its memory is freed like torch's own, so either of the two may be in charge by then.
struct Refilling final : c10::Allocator {
  c10::Allocator* const usual = c10::GetDefaultCPUAllocator();

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes >= kLeast && !c10::memoryProfilingEnabled()) {
      void* found = std::malloc(bytes);
      if (found && uintptr_t(found) % kAlignment == 0) return {found, found, raw_deleter(), c10::kCPU};
      std::free(found);
    }
    return usual->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return usual->raw_deleter(); }

  void copy_data(void* to, const void* from, size_t count) const override {
    usual->copy_data(to, from, count);
  }

  // Some builds of torch bring an allocator of their own.
  bool shares_the_heap() const {
    const auto in_use = [] {
      const auto counts = mallinfo();
      return unsigned(counts.uordblks) + unsigned(counts.hblkhd);
    };
    const unsigned before = in_use(), size = 1 << 22;
    const c10::DataPtr probe = usual->allocate(size);
    return in_use() - before - size / 2 < size;
  }
};

}  // namespace

// Counts the passes that want it, under Python's lock. Returns whether it is in charge.
extern "C" int refill_holes(int64_t change) {
  static Refilling* const ours = new Refilling;  // which tensors refer to until the process ends
  static const bool suits = ours->shares_the_heap();
  static int64_t passes = 0;
  passes += change;
  const c10::Allocator* now = c10::GetCPUAllocator();
  if (suits && (now == ours || now == ours->usual)) c10::SetCPUAllocator(passes ? ours : ours->usual);
  return c10::GetCPUAllocator() == ours;
}
