// The layer norm of one row.

struct Params { width: u32, epsilon: f32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read> weight: array<f32>;
@group(0) @binding(2) var<storage, read> bias: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

fn run() {
    let start = group.x * params.width;
    var total = 0.0;
    for (var i = thread; i < params.width; i += THREADS) {
        total += input[start + i];
    }
    let mean = group_sum(total) / f32(params.width);
    var squares = 0.0;
    for (var i = thread; i < params.width; i += THREADS) {
        let centred = input[start + i] - mean;
        squares = fma(centred, centred, squares);
    }
    let scale = norm_scale(group_sum(squares), params.width, params.epsilon);
    for (var i = thread; i < params.width; i += THREADS) {
        out[start + i] = fma((input[start + i] - mean) * scale, weight[i], bias[i]);
    }
}
