// Writes one token's key or value for one head. The table has each token's row, page and slot.

struct Params { key_form: vec4<u32>, value_form: vec4<u32>, entries: u32, head_size: u32, stride: u32, rotated_sides: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read> keys: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> values: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> pool: array<u32>;

// A block whose magnitudes are all below this becomes zeros: its scale would round to that anyway.
const NEGLIGIBLE = 1e-10f;

var<workgroup> block_scales: array<f32, 8>;

fn saturated(vector: u32) -> vec4<f32> {
    return min(max(staged[vector], vec4(-65504.0)), vec4(65504.0));
}

fn rounded(vector: u32, inverse: f32, middle: f32) -> vec4<f32> {
    return min(max(round(saturated(vector) * inverse), vec4(-middle)), vec4(middle - 1.0));
}

// As the CPU does it: the block's extreme is aimed at five places near the lowest code, and the best fit is taken.
fn round_block(half: Half, token: u32, block: u32) -> f32 {
    var highest = vec4(LOWEST);
    var lowest = vec4(-LOWEST);
    for (var i = 0u; i < 8u; i++) {
        highest = max(highest, saturated(8u * block + i));
        lowest = min(lowest, saturated(8u * block + i));
    }
    let high = max(max(highest.x, highest.y), max(highest.z, highest.w));
    let low = min(min(lowest.x, lowest.y), min(lowest.z, lowest.w));
    let extreme = select(low, high, high > -low);
    let middle = f32(1u << (half.bits - 1u));
    var best_fit = 0.0;
    var best_scale = 0.0;
    var best_inverse = 0.0;
    for (var aim = -1.0; aim <= 1.0 && abs(extreme) >= NEGLIGIBLE; aim += 0.5) {
        let inverse = -(middle + aim) / extreme;
        var overlap = 0.0;
        var squares = 0.0;
        for (var i = 0u; i < 8u; i++) {
            let codes = rounded(8u * block + i, inverse, middle);
            overlap = add_products(codes, saturated(8u * block + i), overlap);
            squares = add_products(codes, codes, squares);
        }
        let scale = overlap / squares;
        if overlap * scale > best_fit {
            best_fit = overlap * scale;
            best_scale = scale;
            best_inverse = inverse;
        }
    }
    start_codes(half, 32u * block);
    for (var vector = 8u * block; vector < 8u * block + 8u; vector++) {
        let codes = vec4<u32>(rounded(vector, best_inverse, middle) + middle);
        for (var k = 0u; k < 4u; k++) {
            put_code(half, token, codes[k]);
        }
    }
    return best_scale;
}

fn run() {
    let kv_head = group.x / 2u;
    let is_keys = group.x % 2u == 0u;
    let entry = params.entries + 3u * group.y;
    let half = half_of(select(params.value_form, params.key_form, is_keys), is_keys, table[entry + 1u], kv_head);
    let token = table[entry + 2u];
    let vectors = params.head_size / 4u;
    let place = table[entry] * params.stride + kv_head * vectors + min(thread, vectors - 1u);
    var four = select(values[place], keys[place], is_keys);
    if ((params.rotated_sides >> (group.x % 2u)) & 1u) == 1u {
        staged[thread] = transform_within(four * (1.0 / sqrt(f32(params.head_size))), params.head_size);
        transform_across(vectors, params.head_size);
        four = staged[thread];
    }
    if half.bits == 16u {
        if thread < vectors {
            pool[word_place(half, token, 2u * thread)] = pack_halves(four.xy);
            pool[word_place(half, token, 2u * thread + 1u)] = pack_halves(four.zw);
        }
        return;
    }
    let blocks = params.head_size / 32u;
    if thread < blocks {
        block_scales[thread] = round_block(half, token, thread);
    }
    workgroupBarrier();
    if thread < blocks / 2u {
        let two = vec2(block_scales[2u * thread], block_scales[2u * thread + 1u]);
        pool[first_scale(half) + token * blocks / 2u + thread] = pack_halves(two);
    }
}
