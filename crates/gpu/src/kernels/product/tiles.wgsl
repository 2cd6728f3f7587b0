// Reading the weights. They lie in the CPU's tiles, of 16 rows and one span of columns: words of codes, in which each row
// owns 4 bytes, then any scales, then any minimums. One load gives a word of four rows, which is a *quad* of the strip.

@group(0) @binding(0) var<storage, read> weights: array<vec4<u32>>;

const IS_FLOAT = SCALE_BYTES == 0u;
const WORDS = select(SPAN * BITS / 32u, 7u, IS_BASE_3);
// What a word holds: floats, or fours of codes.
const FIELDS = select(8u, 32u, IS_FLOAT) / BITS;
const CODE_MASK = 0x01010101u * ((1u << min(BITS, 8u)) - 1u);
const TILE = 4u * WORDS + select(SCALE_BYTES * (1u + u32(HAS_MINIMUM)), 0u, IS_BASE_3);
const EVEN_BYTES = 0x00ff00ffu;

// Whether a field of a base-3 tile is one of the two that lie beside the scales. `tiles/src/base3.rs` has that layout.
fn is_in_last_word(field: u32) -> bool {
    return (field % 8u == 7u) & (field >= 16u);
}

// The word that holds a tile's columns from `4 * field` on.
fn word_of(field: u32) -> u32 {
    if IS_BASE_3 {
        return select(select(4u + field / 8u % 2u, 6u, is_in_last_word(field)), field / 8u, field % 8u < 5u);
    }
    return field / FIELDS;
}

fn base_3_codes(word: vec4<u32>, field: u32) -> vec4<u32> {
    let digit = select(field % 8u - 5u + field / 16u * 3u, field % 8u, field % 8u < 5u);
    let power = select(pick(vec4(1u, 3u, 9u, 27u), digit), 81u, digit == 4u);
    // Each byte gets 16 bits of room. Multiplying by the power drops the earlier digits, and by 3 carries out the next.
    let even = (((word & vec4(EVEN_BYTES)) * power) & vec4(EVEN_BYTES)) * 3u;
    let odd = ((((word >> vec4(8u)) & vec4(EVEN_BYTES)) * power) & vec4(EVEN_BYTES)) * 3u;
    let digits = ((even >> vec4(8u)) & vec4(0x00030003u)) | (odd & vec4(0x03000300u));
    let half = word & vec4(0xffffu);
    let fields = ((half | (half << vec4(12u))) >> vec4(field / 8u % 2u * 2u)) & vec4(CODE_MASK);
    return select(digits, fields, is_in_last_word(field));
}

// Four neighbouring columns of each row, as bytes. `word` is the `word_of(tile_field)`.
fn codes_of(word: vec4<u32>, tile_field: u32) -> vec4<u32> {
    if IS_BASE_3 {
        return base_3_codes(word, tile_field);
    }
    let field = tile_field % FIELDS;
    if BITS == 1u {
        return select(word >> vec4(max(field, 1u) - 1u), word << vec4(1u), field == 0u) & vec4(0x02020202u);
    }
    return (word >> vec4(field * BITS)) & vec4(CODE_MASK);
}

fn halves_of(word: vec4<u32>, index: u32) -> vec4<f32> {
    return vec4(unpack_half(word.x, index), unpack_half(word.y, index), unpack_half(word.z, index), unpack_half(word.w, index));
}

fn floats_of(word: vec4<u32>, field: u32) -> vec4<f32> {
    if BITS == 32u {
        return bitcast<vec4<f32>>(word);
    }
    if IS_BRAIN_FLOAT {
        return bitcast<vec4<f32>>(select(word << vec4(16u), word & vec4(0xffff0000u), field == 1u));
    }
    return halves_of(word, field);
}

fn load_scales(tile: u32, quad: u32) -> vec4<u32> {
    if IS_BASE_3 {
        return weights[tile + 4u * (WORDS - 1u) + quad];
    }
    return weights[tile + 4u * WORDS + select(quad / 2u, quad, SCALE_BYTES == 4u)];
}

fn scales_of(loaded: vec4<u32>, quad: u32) -> vec4<f32> {
    if SCALE_BYTES == 4u {
        return bitcast<vec4<f32>>(loaded);
    }
    if IS_BASE_3 {
        return halves_of(loaded, 1u);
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
