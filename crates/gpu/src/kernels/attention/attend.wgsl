// Lets a bundle of up to 8 queries of one KV head attend to one page, and leaves a part for each: the values, weighted by
// `exp(score - top score)`, and then the top score and the total weight.
//
// In the table, a bundle is its first query, their number, where its list of pages is, and the number and the open form of
// the page that it falls in. Queries are numbered by row and then through the heads that share the KV head. A page's lowest
// bit says that it is sealed. Each row has the first position that it sees, and the end.

struct Params {
    open_keys: vec4<u32>,
    open_values: vec4<u32>,
    keys: vec4<u32>,
    values: vec4<u32>,
    bundles: u32,
    sights: u32,
    lists: u32,
    head_size: u32,
    heads: u32,
    sharers: u32,
    first_page: u32,
    wave: u32,
}
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read> queries: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> pool: array<u32>;
@group(0) @binding(3) var<storage, read_write> parts: array<vec2<f32>>;

// Words that are loaded before the first is used.
const BATCH = 8u;

// For each channel, with four queries to a vector.
var<workgroup> factors: array<vec4<f32>, 512>;

// Two neighbouring channels, of any type but f16.
fn decode_pair(half: Half, token: u32, pair: u32) -> vec2<f32> {
    let bit = 2u * pair * half.bits;
    var both = pool[word_place(half, token, bit / 32u)] >> (bit % 32u);
    if bit % 32u + 2u * half.bits > 32u {
        both |= pool[word_place(half, token, bit / 32u + 1u)] << (32u - bit % 32u);
    }
    let codes = vec2<f32>(vec2(both, both >> half.bits) & vec2((1u << half.bits) - 1u));
    if !half.is_tiled {
        let block = token * (params.head_size / 32u) + pair / 16u;
        return (codes - f32(1u << (half.bits - 1u))) * unpack_half(pool[first_scale(half) + block / 2u], block);
    }
    let across = token_in_panels(token, 2u * pair);
    if half.is_keys {
        let even = unpack2x16float(pool[first_scale(half) + 2u * pair]);
        let odd = unpack2x16float(pool[first_scale(half) + 2u * pair + 1u]);
        return fma(codes, vec2(even.x, odd.x), vec2(even.y, odd.y)) * unpack_half(pool[first_lane_scale(half) + across / 2u], across);
    }
    let grid = unpack2x16float(pool[first_scale(half) + across]);
    return fma(codes, grid.xx, grid.yy) * unpack2x16float(pool[first_lane_scale(half) + pair]);
}

// From a token and a pair on, along the pairs for keys and along the tokens for values.
fn load_batch(half: Half, token: u32, pair: u32) -> array<vec2<f32>, BATCH> {
    let along = select(vec2(1u, 0u), vec2(0u, 1u), half.is_keys);
    var batch: array<vec2<f32>, BATCH>;
    if half.bits == 16u {
        for (var i = 0u; i < BATCH; i++) {
            batch[i] = unpack2x16float(pool[word_place(half, token + i * along.x, pair + i * along.y)]);
        }
    } else {
        for (var i = 0u; i < BATCH; i++) {
            batch[i] = decode_pair(half, token + i * along.x, pair + i * along.y);
        }
    }
    return batch;
}

// Its number among all the heads of all the rows.
fn head_of(query: u32) -> u32 {
    return query / params.sharers * params.heads + group.z * params.sharers + query % params.sharers;
}

fn stage_queries(first: u32, last: u32) {
    let vectors = params.head_size / 4u;
    let half = thread / 64u;
    if thread % 64u < vectors {
        var own: array<vec4<f32>, 4>;
        for (var k = 0u; k < 4u; k++) {
            own[k] = queries[head_of(min(first + 4u * half + k, last)) * vectors + thread % 64u];
        }
        for (var k = 0u; k < 4u; k++) {
            factors[2u * (thread % 64u * 4u + k) + half] = vec4(own[0][k], own[1][k], own[2][k], own[3][k]);
        }
    }
    workgroupBarrier();
}

// The thread's token's score for each query.
fn score(keys: Half) -> array<vec4<f32>, 2> {
    var scores: array<vec4<f32>, 2>;
    var batch = load_batch(keys, thread, 0u);
    for (var pair = 0u; pair < params.head_size / 2u; pair += BATCH) {
        let next = load_batch(keys, thread, min(pair + BATCH, params.head_size / 2u - BATCH));
        for (var i = 0u; i < BATCH; i++) {
            for (var half = 0u; half < 2u; half++) {
                let place = 4u * (pair + i) + half;
                scores[half] = fma(factors[place + 2u], batch[i].yyyy, fma(factors[place], batch[i].xxxx, scores[half]));
            }
        }
        batch = next;
    }
    return scores;
}

// For each of the two channels, each query's sum. Tokens that a query does not see have a share of 0, and change nothing.
fn weigh(values: Half, pair: u32, tokens: u32) -> array<vec4<f32>, 4> {
    var sums: array<vec4<f32>, 4>;
    var batch = load_batch(values, 0u, pair);
    for (var token = 0u; token < tokens; token += BATCH) {
        let next = load_batch(values, min(token + BATCH, PAGE_TOKENS - BATCH), pair);
        for (var i = 0u; i < BATCH; i++) {
            for (var half = 0u; half < 2u; half++) {
                let share = shares[2u * (token + i) + half];
                sums[half] = fma(share, batch[i].xxxx, sums[half]);
                sums[2u + half] = fma(share, batch[i].yyyy, sums[2u + half]);
            }
        }
        batch = next;
    }
    return sums;
}

fn run() {
    let bundle = params.bundles + 5u * group.y;
    let first = table[bundle];
    let last = first + table[bundle + 1u] - 1u;
    let number = params.first_page + group.x;
    let start = number * PAGE_TOKENS;
    let end = table[params.sights + last / params.sharers * 2u + 1u];
    if start >= end || start + PAGE_TOKENS <= table[params.sights + first / params.sharers * 2u] {
        return;
    }
    let page = select(table[params.lists + table[bundle + 2u] + number], table[bundle + 4u], number == table[bundle + 3u]);
    let is_sealed = page % 2u == 1u;
    stage_queries(first, last);

    var scores = score(half_of(select(params.open_keys, params.keys, is_sealed), true, page & ~1u, group.z));
    for (var i = 0u; i < 8u; i++) {
        let sight = params.sights + min(first + i, last) / params.sharers * 2u;
        let is_seen = (start + thread >= table[sight]) & (start + thread < table[sight + 1u]);
        scores[i / 4u][i % 4u] = select(LOWEST, scores[i / 4u][i % 4u] * (1.0 / sqrt(f32(params.head_size))), is_seen);
    }
    shares[2u * thread] = scores[0];
    shares[2u * thread + 1u] = scores[1];
    var tops = reduce(true);
    for (var half = 0u; half < 2u; half++) {
        shares[2u * thread + half] = decays_of(scores[half] - tops[half]);
    }
    var totals = reduce(false);

    let pairs = params.head_size / 2u;
    if thread < pairs {
        let values = half_of(select(params.open_values, params.values, is_sealed), false, page & ~1u, group.z);
        var sums = weigh(values, thread, min(end - start, PAGE_TOKENS));
        for (var i = 0u; i < 8u; i++) {
            if first + i <= last {
                let part = (head_of(first + i) * params.wave + group.x) * (pairs + 2u);
                parts[part + thread] = vec2(sums[i / 4u][i % 4u], sums[2u + i / 4u][i % 4u]);
                if thread == 0u {
                    parts[part + pairs] = vec2(tops[i / 4u][i % 4u], totals[i / 4u][i % 4u]);
                }
            }
        }
    }
}
