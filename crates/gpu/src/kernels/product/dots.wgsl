// One thread's product of a quad of rows and a few tokens of one panel. The weights are read and unpacked once for them all.

// With one token, unpacking costs more than multiplying. So codes stay where they are in their nibble, and each place in a
// nibble has a sum of its own, which is shifted down at the end.
const PLACES = select(1u, max(4u / BITS, 1u), TOKENS == 1u);

// The tile that comes next. A compiler would put off each load until it is needed, were they not a step apart.
var<private> words: array<vec4<u32>, WORDS>;
var<private> scales: vec4<f32>;
var<private> minimums: vec4<f32>;

fn load_tile(tile: u32, quad: u32) {
    for (var i = 0u; i < WORDS; i++) {
        words[i] = load_weights(tile + quad + 4u * i);
    }
    if !IS_FLOAT {
        scales = scales_of(tile, quad);
        minimums = minimums_of(tile, quad);
    }
}

fn add_floats(first_chunk: u32) {
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        var columns: array<vec4<f32>, 4>;
        for (var k = 0u; k < 4u; k++) {
            let column = 4u * chunk + k;
            columns[k] = floats_of(words[column / FIELDS], column % FIELDS);
        }
        for (var token = 0u; token < TOKENS; token++) {
            let x = bitcast<vec4<f32>>(records[first_chunk + 8u * chunk + token]);
            let first_two = fma(columns[1], x.yyyy, fma(columns[0], x.xxxx, partial[token]));
            partial[token] = fma(columns[3], x.wwww, fma(columns[2], x.zzzz, first_two));
        }
    }
}

fn codes_in_place(word: vec4<u32>, field: u32) -> vec4<u32> {
    if PLACES == 1u {
        return codes_of(word, field);
    }
    return (word >> vec4(field / PLACES * 4u)) & vec4(CODE_MASK << (field % PLACES * BITS));
}

fn add_column_products(codes: vec4<u32>, x: u32, sums: vec4<i32>) -> vec4<i32> {
    return vec4(
        add_byte_products(codes.x, x, sums.x),
        add_byte_products(codes.y, x, sums.y),
        add_byte_products(codes.z, x, sums.z),
        add_byte_products(codes.w, x, sums.w),
    );
}

fn add_codes(record: u32, place: u32) {
    var sums: array<vec4<i32>, TOKENS * PLACES>;
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        var codes: array<vec4<u32>, 4>;
        for (var k = 0u; k < 4u; k++) {
            let field = 4u * chunk + k;
            codes[k] = codes_in_place(words[field / FIELDS], field % FIELDS);
        }
        for (var token = 0u; token < TOKENS; token++) {
            let x = records[record + place + 8u * chunk + token];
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
    for (var token = 0u; token < TOKENS; token++) {
        let two = records[record + place / 2u + 8u * CHUNKS + token / 2u];
        let factors = select(two.xy, two.zw, token % 2u == 1u);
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
    let end = min(first_span + divide_up(params.spans, SLICES), params.spans);
    for (var span = first_span; span < end; span++) {
        let record = (first_token / 8u * params.spans + span) * RECORD;
        if IS_FLOAT {
            add_floats(record + first_token % 8u);
        } else {
            add_codes(record, first_token % 8u);
        }
        if span + 1u < end {
            load_tile(first_tile + (span + 1u) * TILE, quad);
        }
    }
}
