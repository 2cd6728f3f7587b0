// Reading the weights. They lie in the CPU's tiles, of 16 rows and one span of columns: words of codes, in which each row
// owns 4 bytes, then any scales, then any minimums. One load gives a word of four rows, which is a *quad* of the strip.

@group(0) @binding(0) var<storage, read> weights: array<vec4<u32>>;

const IS_FLOAT = SCALE_BYTES == 0u;
const WORDS = SPAN * BITS / 32u;
// What a word holds: floats, or fours of codes.
const FIELDS = select(8u, 32u, IS_FLOAT) / BITS;
const CODE_MASK = 0x01010101u * ((1u << min(BITS, 8u)) - 1u);
const TILE = 4u * WORDS + SCALE_BYTES * (1u + u32(HAS_MINIMUM));

// Four neighbouring columns of each row, as bytes.
fn codes_of(word: vec4<u32>, field: u32) -> vec4<u32> {
    if BITS == 1u {
        return select(word >> vec4(max(field, 1u) - 1u), word << vec4(1u), field == 0u) & vec4(0x02020202u);
    }
    return (word >> vec4(field * BITS)) & vec4(CODE_MASK);
}

fn floats_of(word: vec4<u32>, field: u32) -> vec4<f32> {
    if BITS == 32u {
        return bitcast<vec4<f32>>(word);
    }
    if IS_BRAIN_FLOAT {
        return bitcast<vec4<f32>>(select(word << vec4(16u), word & vec4(0xffff0000u), field == 1u));
    }
    return vec4(unpack_half(word.x, field), unpack_half(word.y, field), unpack_half(word.z, field), unpack_half(word.w, field));
}

fn load_scales(tile: u32, quad: u32) -> vec4<u32> {
    return weights[tile + 4u * WORDS + select(quad / 2u, quad, SCALE_BYTES == 4u)];
}

fn scales_of(loaded: vec4<u32>, quad: u32) -> vec4<f32> {
    if SCALE_BYTES == 4u {
        return bitcast<vec4<f32>>(loaded);
    }
    let four = select(loaded.xy, loaded.zw, quad % 2u == 1u);
    return vec4(unpack2x16float(four.x), unpack2x16float(four.y));
}

fn minimums_of(tile: u32, quad: u32) -> vec4<f32> {
    if HAS_MINIMUM {
        return bitcast<vec4<f32>>(weights[tile + 4u * WORDS + 4u + quad]);
    }
    return vec4(0.0);
}

// CUDA keeps these out of the nearest cache, which is better spent on the input.
fn load_weights(index: u32) -> vec4<u32> {
    return weights[index];
}

// Asks for some weights to be brought into the cache. Only CUDA can.
fn prefetch_weights(index: u32) {}
