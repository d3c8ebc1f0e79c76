#include "cpu/boxes.h"

#include <algorithm>

#include "cpu/arithmetic.h"

namespace bfc::cpu {
namespace {

constexpr int kLast = kImageAxes - 1;

int64_t Span(const WindowAxis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

// A box's inputs along an axis are staged as one span. But where a long stride or dilation would
// leave much of that unread, each tap gets a segment, with an entry for each output.
bool HasSegments(const WindowAxis& axis, int64_t outputs) {
  return outputs * axis.taps < Span(axis, outputs);
}

PerAxis StagedSizes(const Windows& p, PerAxis sizes) {
  for (int a = 0; a < kImageAxes; ++a) {
    sizes[a] = Min(sizes[a] * p.axes[a].taps, Span(p.axes[a], sizes[a]));
  }
  return sizes;
}

// Calls `use(entry, position, step, count)` for each segment: `count` staged entries from `entry`
// on hold the positions from `position` on, `step` apart.
template <class Use>
void ForSegments(const WindowAxis& axis, int64_t largest, int64_t first, int64_t outputs, Use use) {
  const int64_t start = first * axis.stride - axis.padding;
  if (!HasSegments(axis, largest)) return use(0, start, 1, Span(axis, outputs));
  for (int64_t tap = 0; tap < axis.taps; ++tap) {
    use(tap * largest, start + tap * axis.dilation, axis.stride, outputs);
  }
}

}  // namespace

int64_t Volume(const PerAxis& sizes) { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

PerAxis Each(const Windows& p, int64_t WindowAxis::* field) {
  return {p.axes[0].*field, p.axes[1].*field, p.axes[2].*field, p.axes[3].*field};
}

PerAxis DenseStrides(const PerAxis& sizes, int64_t pitch) {
  PerAxis strides;
  for (int a = kLast; a >= 0; pitch *= sizes[a--]) strides[a] = pitch;
  return strides;
}

int64_t Dot(const PerAxis& a, const PerAxis& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

void ListOffsets(const PerAxis& sizes, const PerAxis& strides, std::vector<int64_t>& offsets) {
  offsets.resize(Volume(sizes));
  int64_t* to = offsets.data();
  const int64_t count = sizes[kLast], stride = strides[kLast];
  for (int64_t i = 0; i < sizes[0]; ++i) {
    for (int64_t j = 0; j < sizes[1]; ++j) {
      for (int64_t k = 0; k < sizes[2]; ++k) {
        int64_t offset = Dot({i, j, k, 0}, strides);
        for (int64_t left = count; left > 0; --left, offset += stride) *to++ = offset;
      }
    }
  }
}

int64_t CountBoxes(const Windows& p, const PerAxis& largest) {
  int64_t count = 1;
  for (int a = 0; a < kImageAxes; ++a) count *= CeilDiv(p.axes[a].outputs, largest[a]);
  return count;
}

Box BoxAt(const Windows& p, const PerAxis& largest, int64_t number) {
  Box box;
  for (int a = kLast; a >= 0; --a) {
    const int64_t outputs = p.axes[a].outputs, count = CeilDiv(outputs, largest[a]);
    box.first[a] = number % count * largest[a];
    box.sizes[a] = Min(largest[a], outputs - box.first[a]);
    number /= count;
  }
  return box;
}

Destination DestinationOf(const Convolution& p, int64_t first, int64_t column,
                          const int64_t* offsets) {
  Destination to = {p.epilogue, p.out + first + column, offsets};
  if (to.epilogue.scale) to.epilogue.scale += column;
  if (to.epilogue.bias) to.epilogue.bias += column;
  if (to.epilogue.residual) to.epilogue.residual += first + column;
  return to;
}

int64_t StagedPixels(const Windows& p, const PerAxis& sizes) {
  return Volume(StagedSizes(p, sizes));
}

Stager::Stager(const Windows& p, const PerAxis& largest, Request request,
               const WindowKernels& kernels)
    : p_(p), largest_(largest), request_(request), kernels_(kernels) {
  const int64_t all_channels = p.groups * p.channels;
  x_strides_ = DenseStrides(Each(p, &WindowAxis::inputs), all_channels);
  const bool is_padded = std::any_of(p.axes, p.axes + kImageAxes, [](const WindowAxis& axis) {
    return axis.padding > 0 || Span(axis, axis.outputs) - axis.padding > axis.inputs;
  });
  if (is_padded || request.gate || (request.reads_vectors && all_channels % kernels.lanes)) {
    int64_t pitch = RoundUp(request.channels, request.reads_vectors ? kernels.lanes : 1);
    // Pixels that are a large power of two apart would share a few sets of the cache.
    if (pitch % 128 == 0) pitch += 16;
    const PerAxis sizes = StagedSizes(p, largest);
    staged_strides_ = DenseStrides(sizes, pitch);
    floats_ = RoundUp(Volume(sizes) * pitch + kernels.lanes, 16);
  }
  for (int a = 0; a < kImageAxes; ++a) {
    const WindowAxis& axis = p.axes[a];
    const bool has_segments = floats_ && HasSegments(axis, largest[a]);
    const int64_t stride = floats_ ? staged_strides_[a] : x_strides_[a];
    pixel_strides_[a] = stride * (has_segments ? 1 : axis.stride);
    tap_strides_[a] = stride * (has_segments ? largest[a] : axis.dilation);
  }
}

const float* Stager::Read(const Box& box, int64_t channel, int64_t channels, float* room) const {
  const float* const x = p_.x + channel;
  if (!floats_) {
    return x + Dot(box.first, pixel_strides_) - Dot(Each(p_, &WindowAxis::padding), x_strides_);
  }
  PixelLine line = {};
  line.channels = channels, line.padding = request_.padding, line.pitch = staged_strides_[kLast];
  // `from` is null within the padding. Lines are written in order, as each may overrun its end.
  const auto copy = [&](auto& self, int a, const float* from, float* to) -> void {
    const int64_t inputs = p_.axes[a].inputs;
    const auto segment = [&](int64_t entry, int64_t position, int64_t step, int64_t count) {
      if (a == kLast) {
        const int64_t begin = from ? Min(CeilDiv(Max(-position, 0), step), count) : count;
        const int64_t end = Clamp(CeilDiv(Max(inputs - position, 0), step), begin, count);
        line.before = begin, line.count = end - begin, line.after = count - end;
        line.from = line.count ? from + (position + begin * step) * x_strides_[a] : nullptr;
        line.stride = step * x_strides_[a], line.to = to + entry * line.pitch;
        return kernels_.stage(line);
      }
      for (; count > 0; --count, ++entry, position += step) {
        if (a == 0 && request_.gate) {
          line.gate = request_.gate + position * x_strides_[kLast] + channel;
        }
        const bool is_inside = from && 0 <= position && position < inputs;
        self(self, a + 1, is_inside ? from + position * x_strides_[a] : nullptr,
             to + entry * staged_strides_[a]);
      }
    };
    ForSegments(p_.axes[a], largest_[a], box.first[a], box.sizes[a], segment);
  };
  copy(copy, 0, x, room);
  return room;
}

}  // namespace bfc::cpu
