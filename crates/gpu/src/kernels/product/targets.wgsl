// What the three kernels for products have in common: up to four matrices that read one input, and the order of the sums.
//
// The spans are cut into 32 *slices*. A slice adds up its spans in order, and the slices are then added in order. One kernel
// shares them among threads and the others go through them in turn, to the same bits.

struct Params {
    // For each matrix: where its strips end among those of all, its first tile, and in vectors its first column and
    // the stride of its output.
    ends: vec4<u32>,
    first_tiles: vec4<u32>,
    first_columns: vec4<u32>,
    strides: vec4<u32>,
    spans: u32,
    tokens: u32,
    finish: u32,
    // With FUSED: the first tile of the matrix that the first one gates.
    gated_tile: u32,
    // Where the table has a bit for each strip that is wanted, or NONE.
    wanted: u32,
}
var<immediate> params: Params;
@group(0) @binding(1) var<storage, read> table: array<u32>;
@group(0) @binding(2) var<storage, read> records: array<vec4<u32>>;
@group(0) @binding(3) var<storage, read_write> out_0: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> out_1: array<vec4<f32>>;
@group(0) @binding(5) var<storage, read_write> out_2: array<vec4<f32>>;
@group(0) @binding(6) var<storage, read_write> out_3: array<vec4<f32>>;

const STORE = 0u;
const ADD = 1u;
// The output holds a gate already.
const GATE = 2u;
const FUSED = 3u;

const SLICES = 32u;
const CHUNKS = SPAN / select(16u, 4u, IS_FLOAT);
const RECORD = 8u * CHUNKS + 4u;

struct Strip { matrix: u32, first_tile: u32, gated_tile: u32, column: u32, stride: u32 }

// The slice under way, for a quad of rows and each of the thread's tokens.
var<private> partial: array<vec4<f32>, TOKENS>;

// Threads past the last strip do that one again, and keep nothing.
fn locate(number: u32) -> Strip {
    let strip = min(number, params.ends.w - 1u);
    let matrix = u32(strip >= params.ends.x) + u32(strip >= params.ends.y) + u32(strip >= params.ends.z);
    let own = strip - pick(vec4(0u, params.ends.xyz), matrix);
    let tiles = own * params.spans * TILE;
    let column = pick(params.first_columns, matrix) + 4u * own;
    return Strip(matrix, pick(params.first_tiles, matrix) + tiles, params.gated_tile + tiles, column, pick(params.strides, matrix));
}

// What is in the output, if that matters. Only a product with one matrix adds or gates.
fn earlier(strip: Strip, token: u32, quad: u32) -> vec4<f32> {
    if params.finish == ADD || params.finish == GATE {
        return out_0[token * strip.stride + strip.column + quad];
    }
    return vec4(0.0);
}

fn finish(strip: Strip, token: u32, quad: u32, before: vec4<f32>, product: vec4<f32>) {
    var result = before + product;
    if params.finish >= GATE {
        result = times_sigmoid(before, before) * product;
    }
    store(strip, token, quad, result);
}

fn store(strip: Strip, token: u32, quad: u32, result: vec4<f32>) {
    let place = token * strip.stride + strip.column + quad;
    if strip.matrix == 0u {
        out_0[place] = result;
    } else if strip.matrix == 1u {
        out_1[place] = result;
    } else if strip.matrix == 2u {
        out_2[place] = result;
    } else {
        out_3[place] = result;
    }
}

// The codes are one too high, or eight, so a sum starts low by as much. `factors` are the token's scale and the sum of its codes.
fn start_of_sum(factors: vec2<u32>) -> i32 {
    return -ZERO * bitcast<i32>(factors.y);
}

fn add_term(total: vec4<f32>, sums: vec4<i32>, factors: vec2<u32>, scales: vec4<f32>, minimums: vec4<f32>) -> vec4<f32> {
    let scale = bitcast<f32>(factors.x);
    let scaled = fma(vec4<f32>(sums), scales * scale, total);
    if HAS_MINIMUM {
        return fma(minimums, vec4(f32(bitcast<i32>(factors.y)) * scale), scaled);
    }
    return scaled;
}
