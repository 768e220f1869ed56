"""The Triton kernels of decoding_gpu.py. Only a GPU imports this.

Every tensor is contiguous. Attention divides a tile's keys into splits, so that few tiles still
fill the GPU. Each split gives a query a partial result: its output over those keys, and the log of
its softmax's sum. These pass between the kernels:

    work (1 + items, 3): the number of items, and then each one's tile, split and number of splits
    counts (tokens, LEVELS): how many splits of each level a token has
    partials (tokens, LEVELS, most_splits, heads, width), and log_sums without the last axis

No kernel is specialised on a number, or on a table's alignment, that changes from step to step.
Triton gives annotations a meaning of its own, so only the constants have them.
"""

import triton
import triton.language as tl

from model.kernels import cache

PAGE = tl.constexpr(cache.PAGE)
LEVELS = tl.constexpr(cache.LEVELS)
NEVER = tl.constexpr(-1e30)  # the score of a key that is not seen


@triton.jit
def _keys_to_read(tiles, numbers, tile_count, window):
    """Returns about how many keys each of these tiles reads, which is 0 only for padding."""
    queries = tl.load(tiles + 6 * numbers + 1, numbers < tile_count, other=0)
    keys = tl.load(tiles + 6 * numbers + 3, numbers < tile_count, other=0).to(tl.int32)
    return tl.where(queries > 0, tl.minimum(keys, window), 0)


@triton.jit(do_not_specialize=["tiles", "tile_count", "tokens", "window", "most_splits"])
def divide_work(
    tiles, work, counts, tile_count, tokens, window, most_splits,
    WANTED_ITEMS: tl.constexpr, SHORTEST_SPLIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Lists at most WANTED_ITEMS more items than tiles, and clears `counts`. It is one program."""
    block = tl.arange(0, BLOCK)
    for first in range(0, tokens * LEVELS, BLOCK):
        tl.store(counts + first + block, 0, first + block < tokens * LEVELS)
    all_keys = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, tile_count, BLOCK):
        all_keys += _keys_to_read(tiles, first + block, tile_count, window)
    length = tl.maximum(tl.sum(all_keys) // WANTED_ITEMS + 1, SHORTEST_SPLIT).to(tl.int32)

    items = tl.zeros((), tl.int32)
    for first in range(0, tile_count, BLOCK):
        keys = _keys_to_read(tiles, first + block, tile_count, window)
        splits = tl.minimum((keys + length - 1) // length, most_splits)
        entries = work + 3 * (1 + items + tl.cumsum(splits, 0) - splits)
        for split in range(tl.max(splits)):
            tl.store(entries + 3 * split, first + block, split < splits)
            tl.store(entries + 3 * split + 1, split, split < splits)
            tl.store(entries + 3 * split + 2, splits, split < splits)
        items += tl.sum(splits)
    tl.store(work, items)


@triton.jit
def _attend_rows(
    tensors, settings, tile, split, splits, first_row,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
    IS_CAPPED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes the partial results of ROWS rows. A row is one query's head, of this key head's."""
    q, keys, values, pages, positions, counts, partials, log_sums = tensors
    window, most_splits, scale, softcap = settings
    key_head = tl.program_id(0)
    rows = first_row + tl.arange(0, ROWS)
    is_row = rows < tl.load(tile + 1) * GROUP
    tokens = tl.load(tile) + rows // GROUP
    heads = key_head * GROUP + rows % GROUP
    lanes = tl.arange(0, LANES)
    in_rows = is_row[:, None] & (lanes < WIDTH)[None, :]
    q_rows = tokens * KEY_HEADS * GROUP + heads
    queries = tl.load(q + q_rows[:, None] * WIDTH + lanes[None, :], in_rows, other=0.0)

    # Each row's position, counted from the node's first key.
    reach = (tl.load(positions + tokens, is_row, other=2**30) - tl.load(tile + 4)).to(tl.int32)
    key_count = tl.load(tile + 3).to(tl.int32)
    start = tl.maximum(tl.min(reach) - window + 1, 0) // PAGE * PAGE
    length = tl.cdiv(tl.maximum(key_count - start, 0), splits * STEP) * STEP
    start += split * length
    stop = tl.minimum(start + length, key_count)
    own_pages = pages + tl.load(tile + 2)

    highest = tl.full((ROWS,), NEVER, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, LANES), tl.float32)
    for first_key in tl.range(start, stop, STEP, num_stages=STAGES):
        at = first_key + tl.arange(0, STEP)
        slots = tl.load(own_pages + at // PAGE, at < stop, other=0) * PAGE + at % PAGE
        offsets = (slots * KEY_HEADS + key_head)[:, None] * WIDTH + lanes[None, :]
        in_use = (at < stop)[:, None] & (lanes < WIDTH)[None, :]
        k = tl.load(keys + offsets, in_use, other=0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        if IS_CAPPED:
            scores = softcap * (1 - 2 / (1 + tl.exp(scores * (2 / softcap))))
        distance = reach[:, None] - at[None, :]
        is_seen = (at < stop)[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(is_seen, scores, NEVER)
        # A row that has seen no key yet sums rubbish, which a weight of zero later removes.
        top = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp(scores - top[:, None])
        kept = tl.exp(highest - top)
        total = total * kept + tl.sum(weights, 1)
        v = tl.load(values + offsets, in_use, other=0.0).to(queries.dtype)
        out = tl.dot(weights.to(v.dtype), v, out * kept[:, None], input_precision="ieee")
        highest = top

    total = tl.maximum(total, 1.0)  # it is less only if the split has no keys
    levels = tokens * LEVELS + tl.load(tile + 5)
    places = (levels * most_splits + split) * KEY_HEADS * GROUP + heads
    out = (out / total[:, None]).to(partials.dtype.element_ty)
    tl.store(partials + places[:, None] * WIDTH + lanes[None, :], out, in_rows)
    tl.store(log_sums + places, highest + tl.log(total), is_row)
    tl.store(counts + levels, splits, is_row & (heads == 0) & (split == 0))


@triton.jit(do_not_specialize=["tiles", "pages", "positions", "window", "most_splits"])
def attend_splits(
    q, keys, values, tiles, pages, positions, work, counts, partials, log_sums,
    window, most_splits, scale, softcap,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
    IS_CAPPED: tl.constexpr, FEW_ROWS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    FEW_STAGES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Takes one key head of some items. A tile of one query costs FEW_ROWS rows, and not ROWS."""
    tensors = q, keys, values, pages, positions, counts, partials, log_sums
    settings = window, most_splits, scale, softcap
    for item in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        entry = work + 3 * (1 + item)
        tile = tiles + 6 * tl.load(entry)
        split = tl.load(entry + 1)
        splits = tl.load(entry + 2)
        rows = tl.load(tile + 1).to(tl.int32) * GROUP
        if FEW_ROWS < ROWS and rows <= FEW_ROWS:
            _attend_rows(
                tensors, settings, tile, split, splits, 0,
                KEY_HEADS, GROUP, WIDTH, LANES, IS_CAPPED, FEW_ROWS, STEP, FEW_STAGES,
            )  # fmt: skip
        else:
            for first_row in range(0, rows, ROWS):
                _attend_rows(
                    tensors, settings, tile, split, splits, first_row,
                    KEY_HEADS, GROUP, WIDTH, LANES, IS_CAPPED, ROWS, STEP, STAGES,
                )  # fmt: skip


@triton.jit(do_not_specialize=["most_splits"])
def merge_splits(
    counts, partials, log_sums, sinks, out, most_splits,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Weights the partial results of ROWS heads of a token by their shares of the softmax."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    lanes = tl.arange(0, LANES)
    in_rows = (heads < HEADS)[:, None] & (lanes < WIDTH)[None, :]
    # Without sinks, this is one that no key leaves any weight.
    highest = tl.full((ROWS,), NEVER, tl.float32)
    if sinks is not None:
        highest = tl.load(sinks + heads, heads < HEADS, other=0.0).to(tl.float32)
    total = tl.full((ROWS,), 1.0, tl.float32)
    merged = tl.zeros((ROWS, LANES), tl.float32)
    for level in tl.static_range(LEVELS):
        for split in range(tl.load(counts + token * LEVELS + level)):
            places = ((token * LEVELS + level) * most_splits + split) * HEADS + heads
            log_sum = tl.load(log_sums + places, heads < HEADS, other=0.0)
            part = tl.load(partials + places[:, None] * WIDTH + lanes[None, :], in_rows, other=0.0)
            top = tl.maximum(highest, log_sum)
            kept = tl.exp(highest - top)
            weight = tl.exp(log_sum - top)
            total = total * kept + weight
            merged = merged * kept[:, None] + part.to(tl.float32) * weight[:, None]
            highest = top
    merged = (merged / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + (token * HEADS + heads)[:, None] * WIDTH + lanes[None, :], merged, in_rows)


@triton.jit(do_not_specialize=["sources", "targets"])
def delta_step(
    states, sources, targets, q, k, v, g, beta, out,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    DECAYS_BY_LANE: tl.constexpr, NORMALIZES: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Advances some columns of one head's state, which depend on no other column."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    head = tl.program_id(1)
    row = tl.program_id(2)
    lanes = tl.arange(0, LANES)
    in_key = lanes < KEY_WIDTH
    in_value = columns < WIDTH
    key_row = row * KEY_HEADS + head // (HEADS // KEY_HEADS)
    value_row = row * HEADS + head
    query = tl.load(q + key_row * KEY_WIDTH + lanes, in_key, other=0.0).to(tl.float32)
    key = tl.load(k + key_row * KEY_WIDTH + lanes, in_key, other=0.0).to(tl.float32)
    value = tl.load(v + value_row * WIDTH + columns, in_value, other=0.0).to(tl.float32)
    if NORMALIZES:
        query *= tl.rsqrt(tl.sum(query * query) + 1e-6)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
    if DECAYS_BY_LANE:
        log_decay = tl.load(g + value_row * KEY_WIDTH + lanes, in_key, other=0.0)[:, None]
    else:
        log_decay = tl.load(g + value_row)

    size = HEADS * KEY_WIDTH * WIDTH
    offsets = (head * KEY_WIDTH + lanes)[:, None] * WIDTH + columns[None, :]
    in_state = in_key[:, None] & in_value[None, :]
    state = tl.load(states + tl.load(sources + row) * size + offsets, in_state, other=0.0)
    state *= tl.exp(log_decay.to(tl.float32))
    change = tl.load(beta + value_row).to(tl.float32) * (value - tl.sum(key[:, None] * state, 0))
    state += key[:, None] * change[None, :]
    tl.store(states + tl.load(targets + row) * size + offsets, state, in_state)
    output = tl.sum(query[:, None] * state, 0) * KEY_WIDTH**-0.5
    tl.store(out + value_row * WIDTH + columns, output.to(out.dtype.element_ty), in_value)
