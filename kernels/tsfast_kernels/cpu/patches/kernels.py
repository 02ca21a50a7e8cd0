"""Unfolding, embedding and scoring patches on the CPU."""

from ..compiler import inline
from ..matrix import clear, matmul, pack, transpose, unpack
from ..runtime import Address, Kernel, Struct, View, share, vectors
from ..simd import (
    LANES,
    Mask,
    Pointer,
    Vec,
    absolute,
    bytes_at,
    floats_at,
    gather_first,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    load_flags,
    longs_at,
    prefetch,
    splat,
    stack_longs,
    store,
    store_first,
    where,
)

BLOCK = 48  # patches per matrix product
_AHEAD = 512  # numbers to prefetch ahead


class Args(Struct):
    series: View
    selection: View
    hidden: Address  # [rows, total] bool
    valid: View  # like series
    per_patch: View  # [rows * selected, n]: a gradient or a prediction
    out: Address
    weight: View
    bias: View
    pos: View
    dweight: Address  # one per thread, as are the next two
    dbias: Address
    dpos: Address
    memory: View
    sums: Address  # each thread's errors and count
    factor: Address  # on the loss's gradient
    rows: int
    channels: int
    steps: int
    length: int
    stride: int
    start: int
    total: int
    selected: int
    size: int  # of an embedding, or of a group of rows
    value: float  # the fill, or a factor


@inline
def _row_offset(a: Args, view: View, row: int) -> int:
    outer = row // a.channels
    return outer * view.s0 + (row - outer * a.channels) * view.s1


@inline
def _number(a: Args, index_offset: int, k: int) -> int:
    return (
        longs_at(a.selection.address)[index_offset + k * a.selection.s2]
        if a.selection.address
        else k
    )


@inline
def _lane_offsets(offsets: Pointer, stride: int) -> Pointer:
    for lane in range(LANES):
        offsets[lane] = lane * stride
    return offsets


@inline
def _read(at: Pointer, stride: int, offsets: Pointer, count: int) -> Vec:
    return load_first(at, count) if stride == 1 else gather_first(at, offsets, count)


@inline
def _stretch(a: Args, at: int, stop: int) -> tuple[int, int, int]:
    """The row of patch `at`, and the range in it of the patches from there to `stop`."""
    row = at // a.selected
    first = at - row * a.selected
    return row, first, min(a.selected, first + stop - at)


@inline
def _collect(
    a: Args, offsets: Pointer, target: Pointer, ld: int, numbers: Pointer, at: int, stop: int
) -> None:
    """Copies up to BLOCK patches, and notes their numbers."""
    length, step, done = a.length, a.series.s2, 0
    while at + done < stop:
        row, first, last = _stretch(a, at + done, stop)
        series = floats_at(a.series.address) + (_row_offset(a, a.series, row) + a.start * step)
        index = _row_offset(a, a.selection, row)
        for k in range(first, last):  # selected patches lie too far apart for the hardware to guess
            prefetch(series + _number(a, index, k) * a.stride * step)
        for k in range(first, last):
            numbers[done] = n = _number(a, index, k)
            hidden = a.hidden and bytes_at(a.hidden)[row * a.total + n]
            for p in range(0, length, LANES):
                at_step = series + (n * a.stride + p) * step
                value = splat(a.value) if hidden else _read(at_step, step, offsets, length - p)
                store_first(target + (done * ld + p), value, length - p)
            done += 1


@Kernel
def patch_unfold(a: Args, part: int, parts: int) -> None:
    offsets, numbers = _lane_offsets(stack_longs(LANES), a.series.s2), stack_longs(BLOCK)
    start, stop = share(a.rows * a.selected, part, parts)
    for at in range(start, stop, BLOCK):
        target = floats_at(a.out) + at * a.length
        _collect(a, offsets, target, a.length, numbers, at, min(at + BLOCK, stop))


@inline
def _add_patches(a: Args, offsets: Pointer, sums: Pointer, row: int) -> None:
    length, index, grad = a.length, _row_offset(a, a.selection, row), a.per_patch
    for k in range(a.selected):
        n = _number(a, index, k)
        if a.hidden and bytes_at(a.hidden)[row * a.total + n]:
            continue
        patch = floats_at(grad.address) + (row * a.selected + k) * grad.s0
        for p in range(0, length, LANES):
            at = sums + (a.start + n * a.stride + p)
            store(at, load(at) + _read(patch + p * grad.s1, grad.s1, offsets, length - p) * a.value)


@Kernel
def patch_fold(a: Args, part: int, parts: int) -> None:
    """`series` is the target. Up to `size` neighbouring rows are summed in scratch memory."""
    sums, ld = floats_at(a.memory.address) + part * a.memory.s0, (vectors(a.steps) + 1) * LANES
    offsets, step = _lane_offsets(stack_longs(LANES), a.per_patch.s1), a.series.s2
    row, stop = share(a.rows, part, parts)
    while row < stop:
        count = min(a.size, stop - row, a.channels - row % a.channels)
        clear(sums, count * ld)
        for i in range(count):
            _add_patches(a, offsets, sums + i * ld, row + i)
        target = floats_at(a.series.address) + _row_offset(a, a.series, row)
        if step == 1:
            unpack(target, 0, sums, 0, 1, a.steps)
        else:
            transpose(target, step, sums, ld, count, a.steps, False)
        row += count


@Kernel
def patch_embed(a: Args, part: int, parts: int) -> None:
    offsets, numbers = _lane_offsets(stack_longs(LANES), a.series.s2), stack_longs(BLOCK)
    size, wide = a.size, vectors(a.size)
    ld, width = vectors(a.length + 1) * LANES, wide * LANES
    patches = floats_at(a.memory.address) + part * a.memory.s0
    tile, pos, has_pos = patches + BLOCK * ld, floats_at(a.pos.address), a.pos.address != 0
    weight = tile + BLOCK * width
    pack(weight, width, floats_at(a.weight.address), a.weight.s1, a.weight.s0, a.length, size, 1.0)
    if a.bias.address:  # as one more row of the weight, for a step of 1 after each patch
        pack(weight + a.length * width, 0, floats_at(a.bias.address), 0, a.bias.s0, 1, size, 1.0)
    for i in range(BLOCK):
        patches[i * ld + a.length] = 1.0
    pos_row, (start, stop) = a.pos.s0, share(a.rows * a.selected, part, parts)
    for at in range(start, stop, BLOCK):
        count = min(BLOCK, stop - at)
        _collect(a, offsets, patches, ld, numbers, at, at + count)
        matmul(tile, width, patches, ld, 1, weight, width, count, wide, a.length + 1, False)
        for i in range(count):
            out, own = floats_at(a.out) + (at + i) * size, pos + numbers[i] * pos_row
            for d in range(0, size, LANES):
                prefetch(out + (BLOCK * size + d))
                value = load(tile + (i * width + d))
                if has_pos:
                    value += load_first(own + d, size - d)
                store_first(out + d, value, size - d)


@Kernel
def patch_embed_backward(a: Args, part: int, parts: int) -> None:
    offsets, numbers = _lane_offsets(stack_longs(LANES), a.series.s2), stack_longs(BLOCK)
    length, wide, grad = a.length, vectors(a.size), a.per_patch
    ld, width = vectors(length) * LANES, wide * LANES
    patches = floats_at(a.memory.address) + part * a.memory.s0
    tile = patches + BLOCK * ld
    start, stop = share(a.rows * a.selected, part, parts)
    for at in range(start, stop, BLOCK):
        count = min(BLOCK, stop - at)
        _collect(a, offsets, patches, ld, numbers, at, at + count)
        pack(
            tile,
            width,
            floats_at(grad.address) + at * grad.s0,
            grad.s0,
            grad.s1,
            count,
            a.size,
            1.0,
        )
        if a.dweight:
            sums = floats_at(a.dweight) + part * ld * width
            matmul(
                sums, width, patches, 1, ld, tile, width, (length + 7) // 8 * 8, wide, count, True
            )
        for d in range(0, width if a.dbias else 0, LANES):
            total, sums = splat(0.0), floats_at(a.dbias) + (part * width + d)
            for i in range(count):
                total += load(tile + (i * width + d))
            store(sums, load(sums) + total)
        for i in range(count if a.dpos else 0):
            sums = floats_at(a.dpos) + (part * a.total + numbers[i]) * width
            for d in range(0, width, LANES):
                store(sums + d, load(sums + d) + load(tile + (i * width + d)))


@inline
def _flags(flags: Pointer, step: int, count: int) -> Mask:
    if step == 1:
        return load_flags(flags, count)
    bits = 0
    for lane in range(min(count, LANES)):
        bits |= flags[lane * step] << lane
    return bits << (31 - lane_numbers()) < 0


@Kernel
def patch_loss(a: Args, part: int, parts: int) -> None:
    """With `out`, writes the signs of the errors times `factor`; else sums errors and counts."""
    length, stride, step = a.length, a.stride, a.series.s2
    factor = floats_at(a.factor)[0] if a.out else 0.0
    pred, pred_row, pred_step = floats_at(a.per_patch.address), a.per_patch.s0, a.per_patch.s1
    offsets = _lane_offsets(stack_longs(LANES), step)
    pred_offsets, out = _lane_offsets(stack_longs(LANES), pred_step), a.out
    at, stop = share(a.rows * a.selected, part, parts)
    error_sum = count_sum = 0.0
    while at < stop:
        row, first, last = _stretch(a, at, min(stop, at + 256))
        numbers, number_step = (
            longs_at(a.selection.address) + _row_offset(a, a.selection, row),
            a.selection.s2,
        )
        valid, valid_step = (
            a.valid.address and a.valid.address + _row_offset(a, a.valid, row),
            a.valid.s2,
        )
        series = floats_at(a.series.address) + _row_offset(a, a.series, row)
        errors = counts = splat(0.0)
        for p in range(0, length, LANES):
            lanes, origin = length - p, a.start + p
            for k in range(first, last):
                t, place = origin + numbers[k * number_step] * stride, at + k - first
                guess, actual = pred + (place * pred_row + p * pred_step), series + t * step
                prefetch(guess + _AHEAD)
                prefetch(actual + _AHEAD)
                error = _read(guess, pred_step, pred_offsets, lanes) - _read(
                    actual, step, offsets, lanes
                )
                if valid:
                    scored = _flags(bytes_at(valid) + t * valid_step, valid_step, lanes)
                    error, counts = where(scored, error, 0.0), counts + where(scored, 1.0, 0.0)
                if out:
                    sign = where(error > 0.0, factor, where(error < 0.0, -factor, 0.0))
                    prefetch(floats_at(out) + (place * length + _AHEAD))
                    store_first(floats_at(out) + (place * length + p), sign, lanes)
                else:
                    errors += absolute(error)
        error_sum += lane_sum(errors)
        count_sum += lane_sum(counts) if valid else (last - first) * length
        at += last - first
    if not a.out:
        sums = floats_at(a.sums) + 2 * part
        sums[0], sums[1] = error_sum, count_sum
