#include <algorithm>
#include <stdexcept>
#include <string>

#include "ogl/executor.h"

namespace ogl {

void Layout::add_slot(int limit, int capacity, const std::vector<Segment>& members, Filter filter) {
  constexpr int64_t kLargest = int64_t{1} << 48;  // keeps every offset far from overflow
  if (limit < 0 || capacity < limit || capacity > kMaxRank) {
    throw std::invalid_argument("a slot's rank is out of range");
  }
  if (capacity == 0 && members.size() > 1) {
    throw std::invalid_argument("a slot without a basis takes one tensor");
  }
  Slot slot{0,
            row_floats,
            spectrum_doubles,
            limit,
            capacity,
            static_cast<int32_t>(segments.size()),
            static_cast<int32_t>(members.size()),
            filter};
  for (Segment segment : members) {
    if (segment.size < 0 || segment.size > kLargest - slot.size || row_floats > kLargest) {
      throw std::invalid_argument("a slot's size is out of range");
    }
    // A plain step treats each element alone, so it can walk in memory order.
    if (capacity == 0 && filter.groups == 0) segment.pixels = 1;
    segment.start = slot.size;
    slot.size += segment.size;
    segments.push_back(segment);
  }
  row_floats += (slot.size + kPanel - 1) / kPanel * kPanel * capacity;
  spectrum_doubles += capacity * (capacity + 1);
  slots.push_back(slot);
}

State Layout::state_of(const TensorView& rows, const TensorView& spectra, const TensorView& counts,
                       int device) const {
  int64_t counted = static_cast<int64_t>(slots.size());
  while (counted > 0 && slots[counted - 1].capacity == 0) --counted;
  const auto holds = [&](const TensorView& view, DType dtype, int64_t elements) {
    return view.dtype == dtype && view.device == device && view.is_contiguous() &&
           view.numel() >= elements;
  };
  const bool aligned = reinterpret_cast<uintptr_t>(rows.data) % 16 == 0;
  if (!aligned || !holds(rows, DType::kFloat32, row_floats) ||
      !holds(spectra, DType::kFloat64, spectrum_doubles) ||
      !holds(counts, DType::kInt32, 3 * counted)) {
    throw std::invalid_argument("the tensors of the gradient space no longer fit its slots");
  }
  return {rows.as<float>(), spectra.as<double>(), counts.as<Counts>()};
}

Filter filter_of(const TensorView& covariance, const TensorView& matrix, const TensorView& weight) {
  constexpr int64_t kMostMultiplyAdds = 1 << 21;
  const int64_t groups = matrix.shape[0], fan_in = matrix.shape[1], size = weight.numel();
  for (const TensorView& view : {covariance, matrix}) {
    if (view.dtype != DType::kFloat32 || view.device != weight.device || view.dims != 3 ||
        view.shape != decltype(view.shape){groups, fan_in, fan_in} || !view.is_contiguous() ||
        view.numel() == 0 || size % (groups * fan_in) != 0) {
      throw std::invalid_argument("the tensors of a filter no longer fit its layer");
    }
  }
  if (size > kMostMultiplyAdds / fan_in) return {};
  return {covariance.as<float>(), matrix.as<float>(), static_cast<int32_t>(groups),
          static_cast<int32_t>(fan_in)};
}

void refuse_overlaps(const Layout& layout, const Call& call) {
  const auto start = [&](Active active) {
    return reinterpret_cast<uintptr_t>(call.gradients[active.first_gradient]);
  };
  std::vector<Active> sorted = call.active;
  std::sort(sorted.begin(), sorted.end(), [&](Active a, Active b) { return start(a) < start(b); });
  for (size_t i = 1; i < sorted.size(); ++i) {
    const Active before = sorted[i - 1];
    if (start(before) + layout.slots[before.slot].size * sizeof(float) > start(sorted[i])) {
      const auto [low, high] = std::minmax(before.slot, sorted[i].slot);
      throw std::invalid_argument("the vectors of slots " + std::to_string(low) + " and " +
                                  std::to_string(high) + " share memory; clone one of them");
    }
  }
}

bool describe_order(const TensorView& tensor, Segment& segment) {
  segment.size = tensor.numel();
  segment.channels = segment.pixels = 1;
  if (tensor.is_contiguous()) return true;
  // Look for one dimension that has moved to the innermost place.
  for (int moved = 0; moved + 1 < tensor.dims; ++moved) {
    TensorView reordered = tensor;
    for (auto* extents : {&reordered.shape, &reordered.strides}) {
      std::rotate(extents->begin() + moved, extents->begin() + moved + 1,
                  extents->begin() + tensor.dims);
    }
    if (!reordered.is_contiguous()) continue;
    segment.channels = tensor.shape[moved];
    for (int d = moved + 1; d < tensor.dims; ++d) segment.pixels *= tensor.shape[d];
    return true;
  }
  return false;
}

}  // namespace ogl
