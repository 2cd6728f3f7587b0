// Adds a bias or another buffer to each row, and applies an activation. The CPU's `gelu` and `gelu_tanh` explain the numbers.

struct Params { vectors: u32, addend_stride: u32, activation: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> addend: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read_write> sums: array<vec4<f32>>;

const GELU = 1u;
const GELU_TANH = 2u;

fn gelu(x: vec4<f32>) -> vec4<f32> {
    let t = 1.0 / fma(abs(x), vec4(0.23164189), vec4(1.0));
    let high = fma(fma(vec4(0.5307027), t, vec4(-0.72657603)), t, vec4(0.7107069));
    let series = fma(fma(high, t, vec4(-0.14224836)), t, vec4(0.1274148)) * t;
    return fma(-abs(x), series * exp(x * x * -0.5), max(x, vec4(0.0)));
}

fn run() {
    let vector = group.x * THREADS + thread;
    if vector >= params.vectors {
        return;
    }
    let place = group.y * params.vectors + vector;
    let sum = sums[place] + addend[group.y * params.addend_stride + vector];
    if params.activation == GELU {
        sums[place] = gelu(sum);
    } else if params.activation == GELU_TANH {
        sums[place] = times_sigmoid(sum, sum * fma(sum * sum, vec4(0.07135481), vec4(1.5957692)));
    } else {
        sums[place] = sum;
    }
}
