// The first half of Gated DeltaNet, for one head of one row. Heads are numbered through the queries, keys and values. A row of
// the result ends with a vector for each value head: its decay, and how much is written.
//
// The table has each row's number, its place in its run, and the earlier inputs of that run's state. All sizes are in vectors.

struct Params { entries: u32, head_size: u32, key_heads: u32, value_heads: u32, taps: u32, gate_stride: u32, epsilon: f32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read> mixed: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> weights: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> alphas: array<f32>;
@group(0) @binding(4) var<storage, read> betas: array<f32>;
@group(0) @binding(5) var<storage, read> decay_rates: array<f32>;
@group(0) @binding(6) var<storage, read> decay_biases: array<f32>;
@group(0) @binding(7) var<storage, read> pool: array<vec4<f32>>;
@group(0) @binding(8) var<storage, read_write> convolved: array<vec4<f32>>;

const BATCH = 4u;

// A device's logarithm is coarse near 1.
fn softplus(x: f32) -> f32 {
    let small = exp(min(x, 20.0));
    let series = small * fma(small, fma(small, 1.0 / 3.0, -0.5), 1.0);
    return select(select(log(1.0 + small), series, small < 0.01), x, x > 20.0);
}

fn run() {
    let entry = params.entries + 3u * group.y;
    let row = table[entry];
    let index = table[entry + 1u];
    let history = table[entry + 2u];
    let channels = (2u * params.key_heads + params.value_heads) * params.head_size;
    let channel = group.x * params.head_size + min(thread, params.head_size - 1u);
    let value_head = max(group.x, 2u * params.key_heads) - 2u * params.key_heads;
    let alpha = alphas[row * params.gate_stride + value_head] + decay_biases[value_head];
    let beta = betas[row * params.gate_stride + value_head];
    let rate = decay_rates[value_head];

    var sum = vec4(0.0);
    for (var first = 0u; first < params.taps; first += BATCH) {
        var inputs: array<vec4<f32>, BATCH>;
        var factors: array<vec4<f32>, BATCH>;
        for (var i = 0u; i < BATCH; i++) {
            let tap = min(first + i, params.taps - 1u);
            let back = params.taps - 1u - tap;
            if back <= index {
                inputs[i] = mixed[(row - back) * channels + channel];
            } else {
                inputs[i] = pool[history + (index + tap) * channels + channel];
            }
            factors[i] = select(vec4(0.0), weights[tap * channels + channel], first + i < params.taps);
        }
        for (var i = 0u; i < BATCH; i++) {
            sum = fma(inputs[i], factors[i], sum);
        }
    }
    var result = select(vec4(0.0), times_sigmoid(sum, sum), thread < params.head_size);
    let out = row * (channels + params.value_heads);
    if group.x < 2u * params.key_heads {
        let wanted_length = select(1.0, 1.0 / sqrt(f32(4u * params.head_size)), group.x < params.key_heads);
        result *= wanted_length / sqrt(group_sum(add_products(result, result, 0.0)) + params.epsilon);
    } else if thread == 0u {
        let strength = times_sigmoid(vec4(1.0), vec4(beta)).x;
        convolved[out + channels + value_head] = vec4(decay_of(rate * softplus(alpha)), strength, 0.0, 0.0);
    }
    if thread < params.head_size {
        convolved[out + channel] = result;
    }
}
