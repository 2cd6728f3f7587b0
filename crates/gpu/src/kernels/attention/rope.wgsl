// Normalises one head of one row if there is a norm, and turns its pairs.

struct Params { stride: u32, head_size: u32, has_norm: u32, epsilon: f32, turn_stride: u32, pairs: u32, are_adjacent: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> norm: array<f32>;
@group(0) @binding(1) var<storage, read> turns: array<f32>;
@group(0) @binding(2) var<storage, read_write> heads: array<f32>;

var<workgroup> head: array<f32, THREADS>;

fn run() {
    let place = group.y * params.stride + group.x * params.head_size + thread;
    let is_inside = thread < params.head_size;
    var value = 0.0;
    var weight = 1.0;
    if is_inside {
        value = heads[place];
        if params.has_norm == 1u {
            weight = norm[thread];
        }
    }
    let is_second = select((thread >= params.pairs), thread % 2u == 1u, params.are_adjacent == 1u);
    let pair = select(thread - u32(is_second) * params.pairs, thread / 2u, params.are_adjacent == 1u);
    let turn = group.y * params.turn_stride + min(pair, params.pairs - 1u);
    let cosine = turns[turn];
    let sine = turns[turn + params.pairs];
    if params.has_norm == 1u {
        value = value * norm_scale(group_sum(value * value), params.head_size, params.epsilon) * weight;
    }
    head[thread] = value;
    workgroupBarrier();
    if thread < 2u * params.pairs {
        let apart = select(params.pairs, 1u, params.are_adjacent == 1u);
        let other = head[select(thread + apart, thread - apart, is_second)];
        value = fma(other, select(-sine, sine, is_second), value * cosine);
    }
    if is_inside {
        heads[place] = value;
    }
}
