#include "layers/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <new>
#include <set>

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

// Free blocks are split and joined. A network whose maps all differ in size would otherwise need a
// block of each size, and map most of them afresh in every step.
class Cache {
 public:
  void* take(int64_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto fit = by_size_.lower_bound({bytes, nullptr});
    char* data;
    if (fit != by_size_.end()) {
      const int64_t rest = fit->first - bytes;
      forget(data = fit->second);
      if (rest > 0) keep(data + bytes, rest);
    } else {
      // Kept blocks may add a quarter to the most that was ever in use at once.
      const int64_t peak = std::max(peak_bytes_, used_bytes_ + bytes);
      shrink_to(peak + peak / 4 - used_bytes_ - bytes);
      data = static_cast<char*>(map_block(bytes));
    }
    used_bytes_ += bytes;
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    return data;
  }

  void give(void* block, int64_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    used_bytes_ -= bytes;
    char* data = static_cast<char*>(block);
    if (by_address_.count(data + bytes)) bytes += forget(data + bytes);
    if (auto before = by_address_.lower_bound(data); before != by_address_.begin()) {
      --before;
      if (before->first + before->second == data) bytes += forget(data = before->first);
    }
    keep(data, bytes);
  }

  int64_t release() {
    const std::lock_guard<std::mutex> lock(mutex_);
    const int64_t released = kept_bytes_;
    shrink_to(0);
    peak_bytes_ = used_bytes_;
    return released;
  }

 private:
  void keep(char* data, int64_t bytes) {
    by_address_.emplace(data, bytes);
    by_size_.emplace(bytes, data);
    kept_bytes_ += bytes;
  }

  // Gives the block's size.
  int64_t forget(char* data) {
    const int64_t bytes = by_address_.extract(data).mapped();
    by_size_.erase({bytes, data});
    kept_bytes_ -= bytes;
    return bytes;
  }

  // The smallest blocks go first, since a large one can stand in for them.
  void shrink_to(int64_t limit) {
    while (kept_bytes_ > limit) {
      char* data = by_size_.begin()->second;
      munmap(data, forget(data));
    }
  }

  std::mutex mutex_;
  std::map<char*, int64_t> by_address_;
  std::set<std::pair<int64_t, char*>> by_size_;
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
