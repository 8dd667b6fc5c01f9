// Copies and fills of boxes that may cross the edge of their buffer.
#pragma once
#include "cpu/vectors.h"

namespace tile {

// Where a box starts on one axis of a buffer, and the index at which the data ends.
struct Axis {
  i64 start, end, stride;
};

// A box of a buffer, without its unit axes.
template <class T, int Rank>
struct Window {
  T* origin;
  bool present;  // false if the box is outside the buffer on one of the unit axes
  Axis axes[Rank];

  // Moves along a unit axis.
  TILE_INLINE Window at(Axis axis) const {
    Window moved = *this;
    moved.present &= axis.start >= 0 && axis.start < axis.end;
    if (moved.present) moved.origin += axis.start * axis.stride;
    return moved;
  }
};

template <class T, int Rank>
TILE_INLINE Window<T, Rank> window(T* origin, const Axis (&axes)[Rank]) {
  Window<T, Rank> result{origin, true, {}};
  for (int axis = 0; axis < Rank; ++axis) result.axes[axis] = axes[axis];
  return result;
}

namespace detail {

struct Span {
  i64 begin, end;
};

// The positions in `within` that hold data.
TILE_INLINE Span clip(Axis axis, Span within) {
  const i64 begin = min(max(-axis.start, within.begin), within.end);
  return {begin, max(min(axis.end - axis.start, within.end), begin)};
}

// Converts adjacent elements.
template <class From, class To>
TILE_INLINE void convert_run(const From* __restrict from, To* __restrict to, i64 count) {
  constexpr int lanes = 8;
  i64 i = 0;
  if constexpr (is_narrow_float<From> && same<To, float>) {
    for (; i + lanes <= count; i += lanes) store_vector(to + i, load_as<To, lanes>(from + i));
  } else if constexpr (same<From, float> && same<To, half>) {
    for (; i + lanes <= count; i += lanes) {
      const auto bits = narrow<half, lanes>(load_as<float, lanes>(from + i));
      store_vector(to + i, __builtin_convertvector(bits, Vector<u16, lanes>));
    }
  }
#pragma GCC unroll 1
  for (; i < count; ++i) to[i] = convert<To>(from[i]);
}

// With no call, which takes longer than a short row.
template <i64 Bytes>
TILE_INLINE void move_bytes(const void* from, void* to) {
  constexpr i64 step = vector_bytes;
  if constexpr (Bytes > 1024) {
    __builtin_memmove(to, from, Bytes);
  } else {
    constexpr i64 whole = Bytes / step * step;
    const u8* const source = static_cast<const u8*>(from);
    u8* const target = static_cast<u8*>(to);
#pragma GCC unroll 4
    for (i64 i = 0; i < whole; i += step) store_vector(target + i, load_vector<Vector<u8, step>>(source + i));
    __builtin_memcpy(target + whole, source + whole, Bytes - whole);
  }
}

// The box's first element, if all of it holds data and its rows are dense. Otherwise null.
template <i64... Extents, class T, int Rank>
TILE_INLINE T* dense_corner(const Window<T, Rank>& box) {
  constexpr i64 extents[] = {Extents...};
  bool is_dense = box.present && box.axes[Rank - 1].stride == 1;
  i64 offset = 0;
#pragma GCC unroll 16
  for (int i = 0; i < Rank; ++i) {
    const Axis axis = box.axes[i];
    is_dense &= axis.start >= 0 && axis.start <= axis.end - extents[i];
    offset += axis.start * axis.stride;
  }
  return is_dense ? box.origin + offset : nullptr;
}

template <i64 Extent, i64... Inner, class From, class To>
TILE_INLINE void copy_dense(const From* from, const Axis* from_axes, To* to, const Axis* to_axes) {
  if constexpr (sizeof...(Inner) > 0) {
    const i64 from_stride = from_axes->stride, to_stride = to_axes->stride;
#pragma GCC unroll 1
    for (i64 i = 0; i < Extent; ++i) {
      copy_dense<Inner...>(from + i * from_stride, from_axes + 1, to + i * to_stride, to_axes + 1);
    }
  } else if constexpr (same<From, To>) {
    move_bytes<Extent * sizeof(To)>(from, to);
  } else {
    convert_run(from, to, Extent);
  }
}

template <int Rank, class T>
inline void fill_axes(T* to, const Axis* axes, const i64* extents, Span span, T value) {
  const Axis axis = *axes;
  for (i64 i = span.begin; i < span.end; ++i) {
    T* const place = to + (axis.start + i) * axis.stride;
    if constexpr (Rank > 1) {
      fill_axes<Rank - 1>(place, axes + 1, extents + 1, clip(axes[1], {0, extents[1]}), value);
    } else {
      __builtin_memcpy(place, &value, sizeof value);  // unlike an assignment, this vectorises for `half` too
    }
  }
}

template <int Rank, class From, class To>
inline void copy_axes(const From* from, const Axis* from_axes, To* to, const Axis* to_axes, const i64* extents) {
  const Axis source = *from_axes, target = *to_axes;
  const Span written = clip(target, {0, *extents}), read = clip(source, written);
  const i64 count = read.end - read.begin;
  if (count < written.end - written.begin) {
    const Span padding[] = {{written.begin, read.begin}, {read.end, written.end}};
    for (const Span span : padding) fill_axes<Rank>(to, to_axes, extents, span, convert<To>(0));
  }
  if (count == 0) return;
  from += (source.start + read.begin) * source.stride;
  to += (target.start + read.begin) * target.stride;
  if constexpr (Rank > 1) {
    for (i64 i = 0; i < count; ++i) {
      copy_axes<Rank - 1>(from + i * source.stride, from_axes + 1, to + i * target.stride, to_axes + 1, extents + 1);
    }
  } else if (source.stride != 1 || target.stride != 1) {
    for (i64 i = 0; i < count; ++i) to[i * target.stride] = convert<To>(from[i * source.stride]);
  } else if constexpr (same<From, To>) {
    __builtin_memmove(to, from, count * sizeof(To));
  } else {
    convert_run(from, to, count);
  }
}

template <class From, class To, int Rank>
__attribute__((noinline)) void copy_clipped(Window<From, Rank> from, const Window<To, Rank>& to,
                                            const i64 (&extents)[Rank]) {
  if (!from.present) from.axes[0].end = 0;
  if (to.present) copy_axes<Rank>(from.origin, from.axes, to.origin, to.axes, extents);
}

}  // namespace detail

template <class T, int Rank>
__attribute__((noinline)) void fill(const Window<T, Rank>& to, const i64 (&extents)[Rank], T value) {
  if (!to.present) return;
  detail::fill_axes<Rank>(to.origin, to.axes, extents, detail::clip(to.axes[0], {0, extents[0]}), value);
}

// What is outside the source reads as 0; what is outside the destination is dropped.
template <i64... Extents, class From, class To, int Rank>
__attribute__((noinline)) void copy(const Window<From, Rank>& from, const Window<To, Rank>& to) {
  const From* const source = detail::dense_corner<Extents...>(from);
  To* const target = detail::dense_corner<Extents...>(to);
  if (source && target) detail::copy_dense<Extents...>(source, from.axes, target, to.axes);
  else detail::copy_clipped(from, to, {Extents...});
}

}  // namespace tile
