// The product for prefill. A workgroup takes a tile of 128 rows and 32 tokens, and shares both through the cache. Each thread
// takes one quad and 8 tokens through all the slices. A file before this one says which tokens, and how to sum a slice.

// Each thread's own, and touched once a slice. In registers they would not leave enough for the slice itself.
var<workgroup> totals: array<array<vec4<f32>, THREADS>, TOKENS>;

fn run() {
    let number = strip_number();
    let strip = locate(number);
    for (var turn = 0u; turn <= u32(params.finish == FUSED); turn++) {
        for (var i = 0u; i < TOKENS; i++) {
            totals[i][thread] = vec4(0.0);
        }
        for (var span = 0u; span < params.spans; span += divide_up(params.spans, SLICES)) {
            sum_own_slice(select(strip.first_tile, strip.gated_tile, turn == 1u), span);
            for (var i = 0u; i < TOKENS; i++) {
                totals[i][thread] += partial[i];
            }
        }
        // Unrolled, this loop would spill registers, so its bound is no constant.
        for (var i = 0u; i < TOKENS && number < params.ends.w && own_token(i) < params.tokens; i++) {
            let token = own_token(i);
            // The gate waits in the output, since there are no registers to spare.
            if turn == 1u {
                finish(strip, token, own_quad(), out_0[token * strip.stride + strip.column + own_quad()], totals[i][thread]);
            } else if params.finish == FUSED {
                store(strip, token, own_quad(), totals[i][thread]);
            } else {
                finish(strip, token, own_quad(), earlier(strip, token, own_quad()), totals[i][thread]);
            }
        }
    }
}
