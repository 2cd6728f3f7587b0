// Lets one head of a bundle of up to 8 queries attend to all the keys of their sequence, 128 at a time. A thread has one
// key while scores are made, and then one channel of the values.
//
// In the table, a bundle is its first query, their number, and the start and the end of its keys.

struct Params { bundles: u32, stride: u32, head_size: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read> queries: array<f32>;
@group(0) @binding(2) var<storage, read> keys: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> values: array<f32>;
@group(0) @binding(4) var<storage, read_write> out: array<f32>;

// The scaled queries: for each channel, with four queries to a vector.
var<workgroup> factors: array<vec4<f32>, 2u * THREADS>;

// Where this workgroup's head starts in a row.
fn head_in(row: u32) -> u32 {
    return row * params.stride + group.y * params.head_size;
}

fn stage_queries(first: u32, last: u32) {
    if thread < params.head_size {
        for (var half = 0u; half < 2u; half++) {
            var four = vec4(0.0);
            for (var k = 0u; k < 4u; k++) {
                four[k] = queries[head_in(min(first + 4u * half + k, last)) + thread];
            }
            factors[2u * thread + half] = four * (1.0 / sqrt(f32(params.head_size)));
        }
    }
    workgroupBarrier();
}

// One key's score for each query.
fn score(key: u32) -> array<vec4<f32>, 2> {
    var scores: array<vec4<f32>, 2>;
    for (var vector = 0u; vector < params.head_size / 4u; vector++) {
        let four = keys[head_in(key) / 4u + vector];
        for (var half = 0u; half < 2u; half++) {
            let place = 8u * vector + half;
            let two = fma(factors[place + 2u], four.yyyy, fma(factors[place], four.xxxx, scores[half]));
            scores[half] = fma(factors[place + 6u], four.wwww, fma(factors[place + 4u], four.zzzz, two));
        }
    }
    return scores;
}

fn run() {
    let bundle = params.bundles + 4u * group.x;
    let first = table[bundle];
    let count = table[bundle + 1u];
    let end = table[bundle + 3u];
    stage_queries(first, first + count - 1u);

    var tops = array(vec4(LOWEST), vec4(LOWEST));
    var totals: array<vec4<f32>, 2>;
    var sums: array<vec4<f32>, 2>;
    var rescales: array<vec4<f32>, 2>;
    for (var start = table[bundle + 2u]; start < end; start += THREADS) {
        var scores = score(min(start + thread, end - 1u));
        for (var half = 0u; half < 2u; half++) {
            scores[half] = select(vec4(LOWEST), scores[half], start + thread < end);
            shares[2u * thread + half] = scores[half];
        }
        var new_tops = reduce(true);
        for (var half = 0u; half < 2u; half++) {
            let top = max(tops[half], new_tops[half]);
            rescales[half] = decays_of(tops[half] - top);
            tops[half] = top;
            shares[2u * thread + half] = decays_of(scores[half] - top);
        }
        var new_totals = reduce(false);
        for (var half = 0u; half < 2u; half++) {
            totals[half] = fma(totals[half], rescales[half], new_totals[half]);
            sums[half] *= rescales[half];
        }
        if thread < params.head_size {
            for (var key = 0u; key < min(THREADS, end - start); key++) {
                let value = vec4(values[head_in(start + key) + thread]);
                sums[0] = fma(shares[2u * key], value, sums[0]);
                sums[1] = fma(shares[2u * key + 1u], value, sums[1]);
            }
        }
        workgroupBarrier();
    }
    if thread < params.head_size {
        for (var i = 0u; i < 8u; i++) {
            if i < count {
                out[head_in(first + i) + thread] = sums[i / 4u][i % 4u] / totals[i / 4u][i % 4u];
            }
        }
    }
}
