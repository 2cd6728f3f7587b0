// The product for decoding. A workgroup takes one strip and up to 8 tokens, and each thread one slice of one quad.

// Of each strip, the part that is fetched while the input is still being made.
const PREFETCHED = 2048u;

var<workgroup> slices: array<vec4<f32>, THREADS * TOKENS>;

// The whole sum for one quad and token, in the first threads.
fn product(first_tile: u32) -> vec4<f32> {
    sum_slice(first_tile, thread % 4u, group.y * TOKENS, thread / 4u * divide_up(params.spans, SLICES));
    for (var token = 0u; token < TOKENS; token++) {
        slices[token * THREADS + thread] = partial[token];
    }
    workgroupBarrier();
    var total = vec4(0.0);
    if thread < 4u * TOKENS {
        for (var slice = 0u; slice < SLICES; slice++) {
            total += slices[thread / 4u * THREADS + 4u * slice + thread % 4u];
        }
    }
    return total;
}

fn is_wanted(strip: Strip) -> bool {
    let number = strip.column / 4u;
    return params.wanted == NONE || ((table[params.wanted + number / 32u] >> (number % 32u)) & 1u) == 1u;
}

fn run() {
    let strip = locate(group.x);
    if params.wanted == NONE {
        for (var i = 8u * thread; i < min(params.spans * TILE, PREFETCHED); i += 8u * THREADS) {
            prefetch_weights(strip.first_tile + i);
        }
    }
    await_inputs();
    let token = group.y * TOKENS + thread / 4u;
    let has_output = thread < 4u * TOKENS && token < params.tokens;
    if !is_wanted(strip) {
        if has_output {
            // Not a constant, which may not be infinite.
            store(strip, token, thread % 4u, vec4(bitcast<f32>(0xff800000u | params.finish)));
        }
        return;
    }
    var before = vec4(0.0);
    if has_output {
        before = earlier(strip, token, thread % 4u);
    }
    var first_tile = strip.first_tile;
    var total = vec4(0.0);
    for (var turn = 0u; turn <= u32(params.finish == FUSED); turn++) {
        if turn == 1u {
            before = total;
            first_tile = strip.gated_tile;
            workgroupBarrier();
        }
        total = product(first_tile);
    }
    if has_output {
        finish(strip, token, thread % 4u, before, total);
    }
}
