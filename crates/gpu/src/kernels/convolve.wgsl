// The convolution of DFlash 2. The table has the number of taps that each row reaches.

struct Params { reaches: u32, width: u32, stride: u32, shift_stride: u32, groups: u32, adds: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read> base: array<f32>;
@group(0) @binding(2) var<storage, read> shifts: array<f32>;
@group(0) @binding(3) var<storage, read> input: array<f32>;
@group(0) @binding(4) var<storage, read_write> out: array<f32>;

fn run() {
    let channel = group.x * THREADS + thread;
    let row = group.y;
    if channel >= params.width {
        return;
    }
    let first_shift = row * params.shift_stride + channel / (params.width / params.groups);
    var total = select(0.0, out[row * params.stride + channel], params.adds == 1u);
    for (var tap = 0u; tap < table[params.reaches + row]; tap++) {
        let weight = base[tap * params.stride + channel] + shifts[first_shift + tap * params.groups];
        total = fma(weight, input[(row - tap) * params.stride + channel], total);
    }
    out[row * params.stride + channel] = total;
}
