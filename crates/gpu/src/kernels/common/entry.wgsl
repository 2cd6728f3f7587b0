// Every kernel starts with this, and defines `run`.

var<private> thread: u32;
var<private> group: vec3<u32>;

const NONE = 0xffffffffu;
const LOWEST = -3e38f;
const INFINITY_BITS = 0x7f800000u;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) local: u32, @builtin(workgroup_id) id: vec3<u32>) {
    thread = local;
    group = id;
    run();
}

fn divide_up(count: u32, size: u32) -> u32 {
    return (count + size - 1u) / size;
}

// Indexing a vector by a variable would move it out of the registers.
fn pick(four: vec4<u32>, index: u32) -> u32 {
    let two = select(four.xy, four.zw, index >= 2u);
    return select(two.x, two.y, index % 2u == 1u);
}

fn sum_of(four: vec4<f32>) -> f32 {
    return (four.x + four.y) + (four.z + four.w);
}

// A driver may fuse a product into a sum or not, and need not choose alike twice. So all such are written as `fma`.
fn add_products(a: vec4<f32>, b: vec4<f32>, total: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, total))));
}

fn decay_of(exponent: f32) -> f32 {
    return select(exp(exponent), 0.0, exponent < -87.0);
}

fn times_sigmoid(value: vec4<f32>, gate: vec4<f32>) -> vec4<f32> {
    return value / (1.0 + exp(min(-gate, vec4(80.0))));
}

// What an RMS norm multiplies by. An overflow must show, and would otherwise scale everything to a harmless-looking zero.
fn norm_scale(squares: f32, count: u32, epsilon: f32) -> f32 {
    let bits = bitcast<u32>(squares);
    let scale = bitcast<u32>(1.0 / sqrt(fma(squares, 1.0 / f32(count), epsilon)));
    return bitcast<f32>(select(scale, bits | 0x400000u, (bits & INFINITY_BITS) == INFINITY_BITS));
}

// Saturating, and with ties to even: a device may round as it likes when it packs.
fn pack_halves(two: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(min(max(two, vec2(-65504.0)), vec2(65504.0)));
    return pack2x16float(bitcast<vec2<f32>>((bits + 0xfffu + ((bits >> vec2(13u)) & vec2(1u))) & vec2(0xffffe000u)));
}

fn unpack_half(word: u32, index: u32) -> f32 {
    return unpack2x16float(word >> (16u * (index % 2u))).x;
}
