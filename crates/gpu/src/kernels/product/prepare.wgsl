// Normalises, rotates and quantises a piece of one row. Each step is optional.
//
// The result is plain rows, or records. A record holds one span of columns for a panel of 8 tokens: chunks of 16 bytes,
// token by token, and then each token's scale and the sum of its codes. For float matrices the chunks hold floats.

struct Params {
    width: u32,
    // In vectors, as is `piece`.
    stride: u32,
    piece: u32,
    has_norm: u32,
    epsilon: f32,
    // 0 for no rotation.
    block: u32,
    inverse: u32,
    // In columns. A `span` of 0 makes rows, and a `scale_group` of 0 floats.
    span: u32,
    scale_group: u32,
}
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> input: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read> norm: array<vec4<f32>>;
// Each sign over the root of the block size.
@group(0) @binding(2) var<storage, read> factors: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> out: array<u32>;

const BATCH = 5u;
// A group whose magnitudes are all below this becomes zeros, since 127 over it could overflow.
const NEGLIGIBLE = 1e-30f;

// For each thread: its largest magnitude, and the sum of its codes.
var<workgroup> magnitudes: array<u32, THREADS>;
var<workgroup> code_sums: array<i32, THREADS>;

fn load(vector: u32) -> vec4<f32> {
    return select(vec4(0.0), input[group.y * params.stride + min(vector, params.stride - 1u)], vector < params.stride);
}

fn scale_of_row() -> f32 {
    var squares = 0.0;
    for (var first = thread; first < params.stride; first += BATCH * THREADS) {
        for (var i = 0u; i < BATCH; i++) {
            let four = load(first + i * THREADS);
            squares = add_products(four, four, squares);
        }
    }
    return norm_scale(group_sum(squares), params.width, params.epsilon);
}

// What a vector is multiplied by before it is transformed.
fn weight_of(vector: u32) -> vec4<f32> {
    var weight = vec4(1.0);
    if params.has_norm == 1u {
        weight = norm[min(vector, params.stride - 1u)];
    }
    if params.block > 0u && params.inverse == 0u {
        weight *= factors[min(vector, params.stride - 1u)];
    }
    return weight;
}

fn store_floats(word: u32, four: vec4<f32>) {
    for (var k = 0u; k < 4u; k++) {
        out[word + k] = bitcast<u32>(four[k]);
    }
}

// Where the record of a vector starts.
fn record_of(vector: u32, chunks: u32) -> u32 {
    return (group.y / 8u * divide_up(params.width, params.span) + 4u * vector / params.span) * (32u * chunks + 16u);
}

fn quantise(vector: u32, four: vec4<f32>) {
    // As integers, so that a NaN wins.
    let bits = bitcast<vec4<u32>>(four) & vec4(0x7fffffffu);
    magnitudes[thread] = max(max(bits.x, bits.y), max(bits.z, bits.w));
    workgroupBarrier();
    var most = 0u;
    let first = thread & ~(params.scale_group / 4u - 1u);
    for (var eight = first; eight < first + params.scale_group / 4u; eight += 8u) {
        for (var i = 0u; i < 8u; i++) {
            most = max(most, magnitudes[eight + i]);
        }
    }
    let largest = bitcast<f32>(most);
    let is_negligible = most < bitcast<u32>(NEGLIGIBLE);
    let codes = vec4<i32>(round(four * select(127.0 / largest, 0.0, is_negligible)));
    let bytes = (bitcast<vec4<u32>>(codes) & vec4(255u)) << vec4(0u, 8u, 16u, 24u);
    let packed = bytes.x | bytes.y | bytes.z | bytes.w;
    code_sums[thread] = add_byte_products(packed, 0x01010101u, 0);
    workgroupBarrier();

    if 4u * vector < params.width {
        let record = record_of(vector, params.span / 16u);
        let place = vector & (params.span / 4u - 1u);
        out[record + place / 4u * 32u + group.y % 8u * 4u + place % 4u] = packed;
        if place == 0u {
            var sum = 0;
            for (var other = thread; other < thread + params.span / 4u; other += 4u) {
                sum += (code_sums[other] + code_sums[other + 1u]) + (code_sums[other + 2u] + code_sums[other + 3u]);
            }
            let tail = record + 2u * params.span + group.y % 8u * 2u;
            out[tail] = bitcast<u32>(select(largest / 127.0, 0.0, is_negligible));
            out[tail + 1u] = bitcast<u32>(sum);
        }
    }
}

fn run() {
    let first = group.x * params.piece;
    // The first of these loads need not wait for the norm.
    let weight = weight_of(first + thread);
    await_inputs();
    var own = load(first + thread) * weight;
    var scale = 1.0;
    if params.has_norm == 1u {
        scale = scale_of_row();
    }
    for (var i = thread; i < params.piece; i += THREADS) {
        if i > thread {
            own = load(first + i) * weight_of(first + i);
        }
        staged[i] = transform_within(own * scale, params.block);
    }
    if params.block > 0u {
        transform_across(params.piece, params.block);
    }
    for (var done = 0u; done < params.piece; done += THREADS) {
        let vector = first + done + thread;
        var four = staged[done + thread];
        if params.scale_group > 0u {
            quantise(vector, four);
        } else if params.span > 0u {
            if 4u * vector / params.span < divide_up(params.width, params.span) {
                let chunks = params.span / 4u;
                store_floats(record_of(vector, chunks) + vector % chunks * 32u + group.y % 8u * 4u, four);
            }
        } else if vector < params.stride {
            if params.inverse == 1u {
                four *= factors[vector];
            }
            store_floats(4u * (group.y * params.stride + vector), four);
        }
    }
}
