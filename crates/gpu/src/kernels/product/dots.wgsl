// One thread's product of a quad of rows and a few tokens of one panel. The weights are read and unpacked once for them all.

// With one token, unpacking costs more than multiplying. So codes stay where they are in their nibble, and each place in a
// nibble has a sum of its own, which is shifted down at the end.
const PLACES = select(1u, max(4u / BITS, 1u), TOKENS == 1u && !IS_BASE_3 && !SUMS_IN_FLOATS);

// One token's chunks are fetched together by the four threads of a slice, into each of two places in turn.
const IS_STAGED = TOKENS == 1u;
var<workgroup> staged: array<vec4<u32>, select(1u, 2u * SLICES * (CHUNKS + 1u), IS_STAGED)>;
var<private> own_stage: u32;

// The tile that comes next. A compiler would put off each load until it is needed, were they not a step apart.
var<private> words: array<vec4<u32>, WORDS>;
var<private> loaded_scales: vec4<u32>;
var<private> minimums: vec4<f32>;

fn load_tile(tile: u32, quad: u32) {
    for (var i = 0u; i < WORDS; i++) {
        words[i] = load_weights(tile + quad + 4u * i);
    }
    if IS_BASE_3 {
        loaded_scales = words[WORDS - 1u];
    } else if !IS_FLOAT {
        loaded_scales = load_scales(tile, quad);
        minimums = minimums_of(tile, quad);
    }
}

fn stage_input(record: u32, quad: u32, step: u32) {
    own_stage = (step % 2u * SLICES + thread / 4u) * (CHUNKS + 1u);
    var own: array<vec4<u32>, CHUNKS / 4u + 1u>;
    for (var i = 0u; i < CHUNKS / 4u + 1u; i++) {
        own[i] = records[record + 8u * min(4u * i + quad, CHUNKS)];
    }
    for (var i = 0u; i < CHUNKS / 4u + 1u; i++) {
        if 4u * i + quad <= CHUNKS {
            staged[own_stage + quad + 4u * i] = own[i];
        }
    }
}

// After the chunks come the factors.
fn input(first: u32, chunk: u32) -> vec4<u32> {
    if IS_STAGED {
        return staged[own_stage + chunk];
    }
    return records[first + 8u * chunk];
}

fn add_floats(first_chunk: u32) {
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        var columns: array<vec4<f32>, 4>;
        for (var k = 0u; k < 4u; k++) {
            let column = 4u * chunk + k;
            columns[k] = floats_of(words[column / FIELDS], column % FIELDS);
        }
        for (var token = 0u; token < TOKENS; token++) {
            let x = bitcast<vec4<f32>>(input(first_chunk + token, chunk));
            let first_two = fma(columns[1], x.yyyy, fma(columns[0], x.xxxx, partial[token]));
            partial[token] = fma(columns[3], x.wwww, fma(columns[2], x.zzzz, first_two));
        }
    }
}

fn codes_in_place(word: vec4<u32>, field: u32) -> vec4<u32> {
    if PLACES == 1u {
        return codes_of(word, field);
    }
    return (word >> vec4(field % FIELDS / PLACES * 4u)) & vec4(CODE_MASK << (field % PLACES * BITS));
}

fn add_column_products(codes: vec4<u32>, x: u32, sums: vec4<i32>) -> vec4<i32> {
    return vec4(
        add_byte_products(codes.x, x, sums.x),
        add_byte_products(codes.y, x, sums.y),
        add_byte_products(codes.z, x, sums.z),
        add_byte_products(codes.w, x, sums.w),
    );
}

// Each token's sum of codes times inputs, over the tile.
var<private> sums: array<vec4<i32>, TOKENS * PLACES>;

// Two half-precision numbers. A code in the low bits of one makes it 1024 plus the code, which spares a conversion.
const RAISED = 0x64006400u;

// For a GPU with no instruction for byte products. A tile's sum stays below 2^24, so it is exact, and the same in any order.
fn sum_in_floats(record: u32, place: u32) {
    var totals: array<vec4<f32>, TOKENS>;
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        for (var k = 0u; k < 4u; k++) {
            let codes = codes_of(words[word_of(4u * chunk + k)], 4u * chunk + k);
            let even = (codes & vec4(EVEN_BYTES)) | vec4(RAISED);
            let odd = ((codes >> vec4(8u)) & vec4(EVEN_BYTES)) | vec4(RAISED);
            for (var column = 0u; column < 4u; column++) {
                let raised = halves_of(select(even, odd, column % 2u == 1u), column / 2u);
                for (var token = 0u; token < TOKENS; token++) {
                    let x = bitcast<i32>(input(record + place + token, chunk)[k] << (24u - 8u * column)) >> 24u;
                    totals[token] = fma(raised, vec4(f32(x)), totals[token]);
                }
            }
        }
    }
    for (var token = 0u; token < TOKENS; token++) {
        sums[token] = vec4<i32>(totals[token]) - 1024 * bitcast<i32>(factors_of(record, place, token).y);
    }
}

fn sum_in_integers(record: u32, place: u32) {
    for (var i = 0u; i < TOKENS * PLACES; i++) {
        sums[i] = vec4(0);
    }
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        var codes: array<vec4<u32>, 4>;
        for (var k = 0u; k < 4u; k++) {
            let field = 4u * chunk + k;
            codes[k] = codes_in_place(words[word_of(field)], field);
        }
        for (var token = 0u; token < TOKENS; token++) {
            let x = input(record + place + token, chunk);
            for (var k = 0u; k < 4u; k++) {
                sums[token + k % PLACES] = add_column_products(codes[k], x[k], sums[token + k % PLACES]);
            }
        }
    }
    for (var other = 1u; other < PLACES; other++) {
        sums[0] += sums[other] >> vec4(other * BITS);
    }
    if PLACES > 1u && BITS == 1u {
        sums[0] *= 2;
    }
}

// A token's scale, and the sum of its codes.
fn factors_of(record: u32, place: u32, token: u32) -> vec2<u32> {
    let two = input(record + place / 2u + token / 2u, CHUNKS);
    return select(two.xy, two.zw, token % 2u == 1u);
}

fn add_codes(quad: u32, record: u32, place: u32) {
    if SUMS_IN_FLOATS {
        sum_in_floats(record, place);
    } else {
        sum_in_integers(record, place);
    }
    let scales = scales_of(loaded_scales, quad);
    for (var token = 0u; token < TOKENS; token++) {
        let factors = factors_of(record, place, token);
        partial[token] = add_term(partial[token], sums[token] + start_of_sum(factors), factors, scales, minimums);
    }
}

fn start_slice(first_tile: u32, quad: u32, first_span: u32) {
    if first_span < params.spans {
        load_tile(first_tile + first_span * TILE, quad);
    }
}

// Leaves the sums of a slice that has been started in `partial`. The first token is even.
fn sum_slice(first_tile: u32, quad: u32, first_token: u32, first_span: u32) {
    for (var token = 0u; token < TOKENS; token++) {
        partial[token] = vec4(0.0);
    }
    let steps = divide_up(params.spans, SLICES);
    for (var step = 0u; step < steps; step++) {
        let span = first_span + step;
        let record = (first_token / 8u * params.spans + span) * RECORD;
        if IS_STAGED {
            if span < params.spans {
                stage_input(record, quad, step);
            }
            workgroupBarrier();
        }
        if span < params.spans {
            if IS_FLOAT {
                add_floats(record + first_token % 8u);
            } else {
                add_codes(quad, record, first_token % 8u);
            }
        }
        if (step + 1u < steps) & (span + 1u < params.spans) {
            load_tile(first_tile + (span + 1u) * TILE, quad);
        }
    }
}
