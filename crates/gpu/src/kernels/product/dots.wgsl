// One thread's product of a quad of rows and a few tokens of one panel. The weights are read and unpacked once for them all.

fn add_floats(tile: u32, quad: u32, first_chunk: u32) {
    var words: array<vec4<u32>, WORDS>;
    for (var i = 0u; i < WORDS; i++) {
        words[i] = load_weights(tile + 4u * i + quad);
    }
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

fn add_column_products(codes: vec4<u32>, x: u32, sums: vec4<i32>) -> vec4<i32> {
    return vec4(
        add_byte_products(codes.x, x, sums.x),
        add_byte_products(codes.y, x, sums.y),
        add_byte_products(codes.z, x, sums.z),
        add_byte_products(codes.w, x, sums.w),
    );
}

fn add_codes(tile: u32, quad: u32, record: u32, place: u32) {
    var words: array<vec4<u32>, WORDS>;
    for (var i = 0u; i < WORDS; i++) {
        words[i] = load_weights(tile + 4u * i + quad);
    }
    let scales = scales_of(tile, quad);
    let minimums = minimums_of(tile, quad);
    var factors: array<vec2<u32>, TOKENS>;
    var sums: array<vec4<i32>, TOKENS>;
    for (var token = 0u; token < TOKENS; token++) {
        let two = records[record + 8u * CHUNKS + place / 2u + token / 2u];
        factors[token] = select(two.xy, two.zw, token % 2u == 1u);
        sums[token] = vec4(start_of_sum(factors[token]));
    }
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        var codes: array<vec4<u32>, 4>;
        for (var k = 0u; k < 4u; k++) {
            let field = 4u * chunk + k;
            codes[k] = codes_of(words[field / FIELDS], field % FIELDS);
        }
        for (var token = 0u; token < TOKENS; token++) {
            let x = records[record + 8u * chunk + place + token];
            let first_two = add_column_products(codes[1], x.y, add_column_products(codes[0], x.x, sums[token]));
            sums[token] = add_column_products(codes[3], x.w, add_column_products(codes[2], x.z, first_two));
        }
    }
    for (var token = 0u; token < TOKENS; token++) {
        partial[token] = add_term(partial[token], sums[token], factors[token], scales, minimums);
    }
}

// Leaves one slice's sums in `partial`. The first token is even.
fn sum_slice(first_tile: u32, quad: u32, first_token: u32, first_span: u32) {
    for (var token = 0u; token < TOKENS; token++) {
        partial[token] = vec4(0.0);
    }
    let end = min(first_span + divide_up(params.spans, SLICES), params.spans);
    for (var span = first_span; span < end; span++) {
        let record = (first_token / 8u * params.spans + span) * RECORD;
        if IS_FLOAT {
            add_floats(first_tile + span * TILE, quad, record + first_token % 8u);
        } else {
            add_codes(first_tile + span * TILE, quad, record, first_token % 8u);
        }
    }
}
