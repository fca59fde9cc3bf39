// Takes the emulated CUDA kernels and the CPU kernels through every branch, and compares them.
// It stands alone because the sanitizers cannot follow torch. tools/sanitize.py builds and runs it.
#include <cstdio>
#include <list>
#include <random>

#include "cuda/ogl.cu"

namespace {

using namespace ogl;

struct Tensor {
  int64_t size, channels = 1, pixels = 1;
};

struct SlotCase {
  int limit, capacity;
  std::vector<Tensor> tensors;
  int groups = 0, fan_in = 0;
};

struct Case {
  const char* name;
  std::vector<SlotCase> slots;
  int earlier_steps;  // taken by the CPU kernels, which are far faster
  Mode mode = Mode::kStep;
  bool manual = false;
  bool repeats = false;  // the last gradient lies inside the basis, which calls for refinement
  Rule rule = Rule::kSgd;
};

// Every array is allocated alone and at its exact size, so that any overrun is seen.
class World {
 public:
  World(const Case& c, MakeExecutor make_executor) {
    for (const SlotCase& slot : c.slots) add_slot(slot);
    const State effective = new_state();
    call_.context = {Mode::kStep, effective, effective, nullptr, nullptr, 0.9f, true, c.rule};
    call_.groups = {{nullptr, 0.1f, 0.9f, 0.01f, 0}, {random_floats(1), 0, 0.5f, 0, 1}};
    for (Settings& group : call_.groups) {
      group.first = Average::of(group.momentum);
      group.second = Average::of(0.99);
      group.eps = 1e-3f;
    }
    const auto earlier = cpu::make_executor(layout_, 0, nullptr, {});
    for (int step = 0; step < c.earlier_steps; ++step) {
      refill_gradients();
      earlier->run(layout_, call_);
    }
    if (!c.repeats) refill_gradients();
    if (c.manual) {
      call_.context.learning = new_state();
      earlier->run(layout_, call_);
    }
    call_.context.mode = c.mode;
    const auto allocate = [&](size_t bytes) { return scratch_.emplace_back(bytes, -1).data(); };
    make_executor(layout_, 0, nullptr, allocate)->run(layout_, call_);
  }

  // False for NaN too.
  bool agrees_with(const World& other) const {
    auto theirs = other.floats_.begin();
    for (const std::vector<float>& mine : floats_) {
      for (size_t i = 0; i < mine.size(); ++i) {
        if (!(std::abs(mine[i] - (*theirs)[i]) < 1e-3f)) return false;
      }
      ++theirs;
    }
    return true;
  }

 private:
  void add_slot(const SlotCase& slot) {
    std::vector<Segment> segments;
    call_.active.push_back(
        {static_cast<int32_t>(layout_.slots.size()), static_cast<int32_t>(call_.gradients.size())});
    for (const auto [size, channels, pixels] : slot.tensors) {
      const int32_t group = segments.size() % 2;
      segments.push_back(
          {random_floats(size), random_floats(size), 0, size, channels, pixels, group});
      segments.back().second_moment = floats_.emplace_back(size, 0.5f).data();
      segments.back().steps = floats_.emplace_back(1, segments.size()).data();
      call_.gradients.push_back(random_floats(size));
    }
    const int area = slot.groups * slot.fan_in * slot.fan_in;
    const Filter filter{random_floats(area), random_floats(area), slot.groups, slot.fan_in};
    layout_.add_slot(slot.limit, slot.capacity, segments, filter);
  }

  State new_state() {
    return {floats_.emplace_back(layout_.row_floats).data(),
            doubles_.emplace_back(layout_.spectrum_doubles).data(),
            counts_.emplace_back(layout_.slots.size()).data()};
  }

  void fill(float* values, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      values[i] = std::uniform_real_distribution(-1.f, 1.f)(random_);
  }

  float* random_floats(int64_t count) {
    fill(floats_.emplace_back(count).data(), count);
    return floats_.back().data();
  }

  void refill_gradients() {
    for (size_t s = 0; s < layout_.segments.size(); ++s) {
      fill(call_.gradients[s], layout_.segments[s].size);
    }
  }

  Layout layout_;
  Call call_;
  std::minstd_rand random_;
  std::list<std::vector<float>> floats_;
  std::list<std::vector<double>> doubles_;
  std::list<std::vector<Counts>> counts_;
  std::list<std::vector<char>> scratch_;
};

}  // namespace

int main() {
  const SlotCase ragged{4, 10, {{27}, {0}, {2 * 19 * 9, 19, 9}, {2101}}}, single{4, 10, {{2101}}};
  const SlotCase spread{2, 3, {{70'001}}}, plain{0, 0, {{8195}}};
  const SlotCase dense{0, 0, {{41 * 18, 2, 9}}, 1, 18}, depthwise{0, 0, {{5 * 25}}, 5, 25};
  const std::vector<Case> cases = {
      {"first step", {ragged, plain, {1, 2, {{2}}}}, 0},
      {"growing basis", {ragged}, 3},
      {"full basis, with a repair", {ragged}, 15},
      {"refinement", {ragged}, 3, Mode::kStep, false, true},
      {"manual commits", {ragged}, 12, Mode::kStep, true},
      {"update alone", {single}, 12, Mode::kLearn},
      {"projection alone", {single}, 3, Mode::kProject, false, true},
      {"rank 64, with scratch in global memory", {{64, 64, {{131}}}}, 70},
      {"spread over blocks, with a repair", {spread}, 15},
      {"spread over blocks, with refinement", {spread}, 2, Mode::kStep, false, true},
      {"filters", {dense, depthwise}, 0},
      {"AdamW", {ragged, plain}, 12, Mode::kStep, false, false, Rule::kAdamW},
      {"AdamW, spread over blocks",
       {{2, 3, {{32'700}, {101}}}},
       2,
       Mode::kStep,
       false,
       false,
       Rule::kAdamW},
  };
  bool passed = true;
  for (const Case& c : cases) {
    const bool agrees = World(c, cuda::make_executor).agrees_with(World(c, cpu::make_executor));
    std::printf("%s: %s\n", c.name, agrees ? "agrees" : "DIFFERS");
    passed &= agrees;
  }
  return passed ? 0 : 1;
}
