#include "layers/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <new>

namespace ogl::layers {
namespace {

constexpr int64_t kLine = 64, kPage = 4096, kHugePage = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kSmallestKept = INT64_MAX;  // the sanitizer guards only what malloc gives
#else
constexpr int64_t kSmallestKept = 32 << 10;
#endif

int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

void* map_block(int64_t bytes) {
  // Huge pages must start on their own boundary, so map more and trim both ends.
  const int64_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  if (slack == 0) return mapped;
  const auto address = reinterpret_cast<int64_t>(mapped);
  const int64_t head = round_up(address, kHugePage) - address;
  char* block = static_cast<char*>(mapped) + head;
  if (head > 0) munmap(mapped, head);
  munmap(block + bytes, slack - head);
#ifdef MADV_HUGEPAGE
  madvise(block, bytes, MADV_HUGEPAGE);
#endif
  return block;
}

class Cache {
 public:
  void* take(int64_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    // The newest block is the likeliest to be in the processor's cache still.
    const auto match = std::find_if(kept_.rbegin(), kept_.rend(),
                                    [&](const Block& block) { return block.bytes == bytes; });
    void* data;
    if (match != kept_.rend()) {
      data = match->data;
      kept_.erase(std::next(match).base());
      kept_bytes_ -= bytes;
    } else {
      // Kept blocks may add a quarter to the most that was ever in use at once.
      const int64_t peak = std::max(peak_bytes_, used_bytes_ + bytes);
      shrink_to(peak + peak / 4 - used_bytes_ - bytes);
      data = map_block(bytes);
    }
    used_bytes_ += bytes;
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    return data;
  }

  void give(void* data, int64_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    kept_.push_back({data, bytes});
    kept_bytes_ += bytes;
    used_bytes_ -= bytes;
  }

  int64_t release() {
    const std::lock_guard<std::mutex> lock(mutex_);
    const int64_t released = kept_bytes_;
    shrink_to(0);
    peak_bytes_ = used_bytes_;
    return released;
  }

 private:
  struct Block {
    void* data;
    int64_t bytes;
  };

  void shrink_to(int64_t limit) {
    while (kept_bytes_ > limit) {
      munmap(kept_.front().data, kept_.front().bytes);
      kept_bytes_ -= kept_.front().bytes;
      kept_.pop_front();
    }
  }

  std::mutex mutex_;
  std::deque<Block> kept_;
  int64_t kept_bytes_ = 0, used_bytes_ = 0, peak_bytes_ = 0;
};

// Never destroyed: tensors can outlive static objects at exit.
Cache& cache() {
  static Cache* instance = new Cache;
  return *instance;
}

}  // namespace

Buffer::Buffer(int64_t floats) : bytes_(std::max<int64_t>(floats, 1) * 4) {
  if (bytes_ >= kSmallestKept) {
    bytes_ = round_up(bytes_, kPage * 4);
    data_ = static_cast<float*>(cache().take(bytes_));
  } else {
    // The size is not rounded up, so that a sanitizer sees an overrun of a single float.
    void* memory;
    if (posix_memalign(&memory, kLine, bytes_) != 0) throw std::bad_alloc();
    data_ = static_cast<float*>(memory);
  }
}

Buffer::~Buffer() {
  if (bytes_ >= kSmallestKept) {
    cache().give(data_, bytes_);
  } else {
    std::free(data_);
  }
}

int64_t release_cached_memory() { return cache().release(); }

}  // namespace ogl::layers
