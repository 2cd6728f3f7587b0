// Looks up the rows of those tokens that are in this part of a matrix.

struct Params { tokens: u32, first_tile: u32, first_row: u32, rows: u32, width: u32, stride: u32 }
var<immediate> params: Params;
@group(0) @binding(1) var<storage, read> table: array<u32>;
@group(0) @binding(2) var<storage, read_write> out: array<u32>;

fn column_of_quad(tile: u32, quad: u32, column: u32) -> vec4<f32> {
    if IS_FLOAT {
        return floats_of(weights[tile + column / FIELDS * 4u + quad], column % FIELDS);
    }
    let bytes = codes_of(weights[tile + word_of(column / 4u) * 4u + quad], column / 4u) << vec4(24u - column % 4u * 8u);
    let codes = (bitcast<vec4<i32>>(bytes) >> vec4(24u)) - ZERO;
    return fma(vec4<f32>(codes), scales_of(load_scales(tile, quad), quad), minimums_of(tile, quad));
}

fn run() {
    let row = table[params.tokens + group.y] - params.first_row;
    let column = group.x * THREADS + thread;
    if row < params.rows && column < params.stride {
        let tile = params.first_tile + (row / 16u * divide_up(params.width, SPAN) + column / SPAN) * TILE;
        out[group.y * params.stride + column] = pick(bitcast<vec4<u32>>(column_of_quad(tile, row % 16u / 4u, column % SPAN)), row % 4u);
    }
}
