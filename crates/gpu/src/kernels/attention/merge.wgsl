// Adds one query's parts from a wave of pages to its whole so far, in order. After the last wave it writes the output.

struct Params { sights: u32, head_size: u32, heads: u32, first_page: u32, wave: u32, is_last: u32, is_rotated: u32, is_gated: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read> parts: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> gates: array<vec4<f32>>;
// Each thread's values, and its own copy of the top score and the total weight.
@group(0) @binding(3) var<storage, read_write> wholes: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> out: array<vec4<f32>>;

const PAGE_TOKENS = 128u;
const BATCH = 8u;

fn run() {
    let vectors = params.head_size / 4u;
    let head = group.y * params.heads + group.x;
    let own = min(thread, vectors - 1u);
    let place = head * vectors + own;
    let is_inside = thread < vectors;
    var values = vec4(0.0);
    var top = LOWEST;
    var total = 0.0;
    if params.first_page > 0u && is_inside {
        values = wholes[2u * place];
        top = wholes[2u * place + 1u].x;
        total = wholes[2u * place + 1u].y;
    }
    let end = min(divide_up(table[params.sights + 2u * group.y + 1u], PAGE_TOKENS), params.first_page + params.wave);
    for (var page = max(table[params.sights + 2u * group.y] / PAGE_TOKENS, params.first_page); page < end; page += BATCH) {
        var later: array<vec4<f32>, BATCH>;
        var weights: array<vec2<f32>, BATCH>;
        for (var i = 0u; i < BATCH; i++) {
            let part = (head * params.wave + min(page + i, end - 1u) - params.first_page) * (vectors + 1u);
            later[i] = parts[part + own];
            weights[i] = parts[part + vectors].xy;
        }
        for (var i = 0u; i < BATCH; i++) {
            if page + i < end {
                let new_top = max(top, weights[i].x);
                let kept = decay_of(top - new_top);
                let taken = decay_of(weights[i].x - new_top);
                values = fma(later[i], vec4(taken), values * kept);
                total = fma(weights[i].y, taken, total * kept);
                top = new_top;
            }
        }
    }
    if params.is_last == 0u {
        if is_inside {
            wholes[2u * place] = values;
            wholes[2u * place + 1u] = vec4(top, total, 0.0, 0.0);
        }
        return;
    }
    if params.is_rotated == 1u {
        staged[thread] = transform_within(values, params.head_size);
        transform_across(vectors, params.head_size);
        values = staged[thread] * (1.0 / sqrt(f32(params.head_size)));
    }
    if is_inside {
        values /= total;
        if params.is_gated == 1u {
            values = times_sigmoid(values, gates[place]);
        }
        out[place] = values;
    }
}
