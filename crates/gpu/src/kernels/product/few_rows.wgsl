// The product for decoding. A workgroup takes one strip and up to 8 tokens, and each thread one slice of one quad.

// Of each strip, the part that is fetched while the input is still being made.
const PREFETCHED = 2048u;

var<workgroup> slices: array<vec4<f32>, THREADS * TOKENS>;

// The whole sum for one quad and token, in the first threads.
fn add_slices() -> vec4<f32> {
    for (var token = 0u; token < TOKENS; token++) {
        slices[token * THREADS + thread] = partial[token];
    }
    workgroupBarrier();
    var total = vec4(0.0);
    if thread < 4u * TOKENS {
        for (var slice = 0u; slice < SLICES; slice++) {
            total += slices[thread / 4u * THREADS + thread % 4u + 4u * slice];
        }
    }
    return total;
}

fn is_wanted(strip: Strip) -> bool {
    if params.wanted == NONE {
        return true;
    }
    await_inputs();
    let number = strip.column / 4u;
    return ((table[params.wanted + number / 32u] >> (number % 32u)) & 1u) == 1u;
}

fn run() {
    let strip = locate(group.x);
    let quad = thread % 4u;
    let first_span = thread / 4u * divide_up(params.spans, SLICES);
    let token = group.y * TOKENS + thread / 4u;
    let has_output = thread < 4u * TOKENS && token < params.tokens;
    if !is_wanted(strip) {
        if has_output {
            // Not a constant, which may not be infinite.
            store(strip, token, quad, vec4(bitcast<f32>(0xff800000u | params.finish)));
        }
        return;
    }
    for (var i = 8u * thread; i < min(params.spans * TILE, PREFETCHED); i += 8u * THREADS) {
        prefetch_weights(strip.first_tile + i);
    }
    start_slice(strip.first_tile, quad, first_span);
    await_inputs();
    var before = vec4(0.0);
    if has_output {
        before = earlier(strip, token, quad);
    }
    var total = vec4(0.0);
    for (var turn = 0u; turn <= u32(params.finish == FUSED); turn++) {
        sum_slice(select(strip.first_tile, strip.gated_tile, turn == 1u), quad, group.y * TOKENS, first_span);
        if turn == 1u {
            before = total;
            workgroupBarrier();
        } else if params.finish == FUSED {
            start_slice(strip.gated_tile, quad, first_span);
        }
        total = add_slices();
    }
    if has_output {
        finish(strip, token, quad, before, total);
    }
}
