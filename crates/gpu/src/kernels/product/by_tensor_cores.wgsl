// A tile of the product for prefill, in which each 32 threads multiply two strips by all four panels together.
//
// Four neighbouring threads have the same quad, and a quarter each of every span's columns. Integer sums are exact, so it does
// not matter which.

// The fours of columns in a quarter, and the words and chunks that they lie in.
const OWN_FIELDS = SPAN / 16u;
const OWN_WORDS = select(WORDS / 4u, 2u, IS_BASE_3);
const OWN_CHUNKS = max(OWN_FIELDS / 4u, 1u);
const STEPS = max(OWN_FIELDS / 2u, 1u);
const TILES_AHEAD = 4u;

fn strip_number() -> u32 {
    return 8u * group.y + thread / 16u;
}

fn own_quad() -> u32 {
    return thread / 4u % 4u;
}

fn own_token(index: u32) -> u32 {
    return 32u * group.x + index / 2u * 8u + thread % 4u * 2u + index % 2u;
}

// The thread's columns of one token, two fours to a step.
fn load_token(record: u32) -> array<vec2<u32>, STEPS> {
    let quarter = thread % 4u;
    var steps: array<vec2<u32>, STEPS>;
    for (var i = 0u; i < OWN_CHUNKS; i++) {
        let chunk = records[record + (quarter * OWN_FIELDS / 4u + i) * 8u + thread % 32u / 4u];
        if OWN_FIELDS == 1u {
            steps[0] = vec2(pick(chunk, quarter), 0u);
        } else if OWN_FIELDS == 2u {
            steps[0] = select(chunk.xy, chunk.zw, quarter % 2u == 1u);
        } else {
            steps[2u * i] = chunk.xy;
            steps[2u * i + 1u] = chunk.zw;
        }
    }
    return steps;
}

fn add_span(tile: u32, span: u32) {
    let first_field = thread % 4u * OWN_FIELDS;
    var words: array<vec4<u32>, OWN_WORDS>;
    for (var i = 0u; i < OWN_WORDS; i++) {
        let word = select(thread % 4u * OWN_WORDS + i, word_of(first_field + 5u * i), IS_BASE_3);
        words[i] = load_weights(tile + 4u * word + own_quad());
    }
    let loaded_scales = load_scales(tile, own_quad());
    let scales = scales_of(loaded_scales, own_quad());
    let minimums = minimums_of(tile, own_quad());
    var tokens: array<array<vec2<u32>, STEPS>, 4>;
    var factors: array<vec4<u32>, 4>;
    for (var panel = 0u; panel < 4u; panel++) {
        let record = ((4u * group.x + panel) * params.spans + span) * RECORD;
        tokens[panel] = load_token(record);
        factors[panel] = records[record + 8u * CHUNKS + thread % 4u];
    }
    var codes: array<vec4<u32>, 2u * STEPS>;
    for (var field = 0u; field < OWN_FIELDS; field++) {
        if IS_BASE_3 {
            let word = select(words[field / 5u], loaded_scales, is_in_last_word(first_field + field));
            codes[field] = codes_of(word, first_field + field);
        } else {
            codes[field] = codes_of(words[field / FIELDS], field);
        }
    }
    for (var panel = 0u; panel < 4u; panel++) {
        let starts = vec2(start_of_sum(factors[panel].xy), start_of_sum(factors[panel].zw));
        var upper = starts.xyxy;
        var lower = starts.xyxy;
        for (var i = 0u; i < STEPS; i++) {
            upper = warp_product(vec4(codes[2u * i].xy, codes[2u * i + 1u].xy), tokens[panel][i], upper);
            lower = warp_product(vec4(codes[2u * i].zw, codes[2u * i + 1u].zw), tokens[panel][i], lower);
        }
        partial[2u * panel] = add_term(partial[2u * panel], vec4(upper.xz, lower.xz), factors[panel].xy, scales, minimums);
        partial[2u * panel + 1u] = add_term(partial[2u * panel + 1u], vec4(upper.yw, lower.yw), factors[panel].zw, scales, minimums);
    }
}

fn sum_own_slice(first_tile: u32, first_span: u32) {
    for (var i = 0u; i < TOKENS; i++) {
        partial[i] = vec4(0.0);
    }
    let end = min(first_span + divide_up(params.spans, SLICES), params.spans);
    for (var span = first_span; span < end; span++) {
        prefetch_weights(first_tile + min(span + TILES_AHEAD, params.spans - 1u) * TILE + thread % 16u * TILE / 16u);
        add_span(first_tile + span * TILE, span);
    }
}
