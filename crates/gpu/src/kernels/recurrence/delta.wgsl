// The second half of Gated DeltaNet: one value head's matrix, taken through one run's tokens while it stays in registers.
//
// The matrix lies key by key. A thread has four values of a band of keys. The table has each run's first row, their number,
// its state, and whether that advances. All sizes are in vectors.

struct Params { runs: u32, head_size: u32, key_heads: u32, value_heads: u32, taps: u32, reads_out: u32, is_grouped: u32, epsilon: f32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read> mixed: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> convolved: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> norm: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read> gates: array<vec4<f32>>;
@group(0) @binding(5) var<storage, read_write> pool: array<vec4<f32>>;
@group(0) @binding(6) var<storage, read_write> out: array<vec4<f32>>;

const VECTORS = LARGEST_HEAD / 4u;
const BANDS = THREADS / VECTORS;
// In vectors of keys.
const BAND = VECTORS / BANDS;

struct Token { queries: array<vec4<f32>, BAND>, keys: array<vec4<f32>, BAND>, value: vec4<f32>, rates: vec2<f32>, gate: vec4<f32> }

var<private> matrix: array<vec4<f32>, 4u * BAND>;

// Each band's share of M·k, M·q and k·q.
var<workgroup> by_keys: array<vec4<f32>, THREADS>;
var<workgroup> by_queries: array<vec4<f32>, THREADS>;
var<workgroup> overlaps: array<f32, BANDS>;
var<workgroup> squares: array<f32, VECTORS>;

fn channels() -> u32 {
    return (2u * params.key_heads + params.value_heads) * params.head_size;
}

// Zeros stand for whatever is past the end of a head.
fn load_vector(head: u32, vector: u32) -> vec4<f32> {
    return select(vec4(0.0), convolved[head + min(vector, params.head_size - 1u)], vector < params.head_size);
}

fn load_token(row: u32) -> Token {
    let first = row * (channels() + params.value_heads);
    let key_head = group.x % params.key_heads;
    var token: Token;
    for (var i = 0u; i < BAND; i++) {
        let vector = thread / VECTORS * BAND + i;
        token.queries[i] = load_vector(first + key_head * params.head_size, vector);
        token.keys[i] = load_vector(first + (params.key_heads + key_head) * params.head_size, vector);
    }
    token.value = load_vector(first + (2u * params.key_heads + group.x) * params.head_size, thread % VECTORS);
    token.rates = convolved[first + channels() + group.x].xy;
    if params.reads_out == 1u && thread < params.head_size {
        token.gate = gates[(row * params.value_heads + group.x) * params.head_size + thread];
    }
    return token;
}

// The new matrix times the query is `decay * M·q + (k·q) * delta`, so one pass over the old one gives both products.
fn advance(given: Token) -> vec4<f32> {
    var token = given;
    var by_key = vec4(0.0);
    var by_query = vec4(0.0);
    var overlap = 0.0;
    for (var i = 0u; i < BAND; i++) {
        overlap = add_products(token.keys[i], token.queries[i], overlap);
        for (var k = 0u; k < 4u; k++) {
            by_key = fma(matrix[4u * i + k], vec4(token.keys[i][k]), by_key);
            by_query = fma(matrix[4u * i + k], vec4(token.queries[i][k]), by_query);
        }
    }
    by_keys[thread] = by_key;
    by_queries[thread] = by_query;
    if thread % VECTORS == 0u {
        overlaps[thread / VECTORS] = overlap;
    }
    workgroupBarrier();
    by_key = vec4(0.0);
    for (var band = 0u; band < BANDS; band++) {
        by_key += by_keys[band * VECTORS + thread % VECTORS];
    }
    let decay = token.rates.xxxx;
    let delta = fma(-decay, by_key, token.value) * token.rates.y;
    for (var i = 0u; i < BAND; i++) {
        for (var k = 0u; k < 4u; k++) {
            matrix[4u * i + k] = fma(vec4(token.keys[i][k]), delta, decay * matrix[4u * i + k]);
        }
    }
    var result = vec4(0.0);
    if thread < VECTORS {
        by_query = vec4(0.0);
        overlap = 0.0;
        for (var band = 0u; band < BANDS; band++) {
            by_query += by_queries[band * VECTORS + thread];
            overlap += overlaps[band];
        }
        result = fma(vec4(overlap), delta, decay * by_query);
        squares[thread] = add_products(result, result, 0.0);
    }
    workgroupBarrier();
    return result;
}

fn read_out(row: u32, result: vec4<f32>, gate: vec4<f32>) {
    var totals = vec4(0.0);
    for (var i = 0u; i < VECTORS; i++) {
        totals[i % 4u] += squares[i];
    }
    let scale = norm_scale(sum_of(totals), 4u * params.head_size, params.epsilon);
    let grouped = group.x % params.key_heads * (params.value_heads / params.key_heads) + group.x / params.key_heads;
    let head = select(group.x, grouped, params.is_grouped == 1u);
    out[(row * params.value_heads + head) * params.head_size + thread] = result * scale * norm[thread] * times_sigmoid(gate, gate);
}

// The first half has read the earlier inputs by now. The workgroups share out the channels.
fn keep_inputs(history: u32, first_row: u32, rows: u32) {
    let earlier = params.taps - 1u;
    for (var channel = group.x * THREADS + thread; channel < channels(); channel += params.value_heads * THREADS) {
        for (var i = 0u; i < earlier; i++) {
            if rows + i < earlier {
                pool[history + i * channels() + channel] = pool[history + (rows + i) * channels() + channel];
            } else {
                pool[history + i * channels() + channel] = mixed[(first_row + rows + i - earlier) * channels() + channel];
            }
        }
    }
}

fn run() {
    let entry = params.runs + 4u * group.y;
    let first_row = table[entry];
    let end = first_row + table[entry + 1u];
    let state = table[entry + 2u];
    let matrix_size = 4u * params.head_size * params.head_size;
    let first_key = thread / VECTORS * 4u * BAND;
    let own = state + group.x * matrix_size + first_key * params.head_size + thread % VECTORS;
    let own_keys = select(0u, max(4u * params.head_size, first_key) - first_key, thread % VECTORS < params.head_size);
    for (var key = 0u; key < 4u * BAND; key++) {
        matrix[key] = select(vec4(0.0), pool[select(state, own + key * params.head_size, key < own_keys)], key < own_keys);
    }
    var token = load_token(first_row);
    for (var row = first_row; row < end; row++) {
        let next = load_token(min(row + 1u, end - 1u));
        let result = advance(token);
        if params.reads_out == 1u && thread < params.head_size {
            read_out(row, result, token.gate);
        }
        token = next;
    }
    if table[entry + 3u] == 1u {
        for (var key = 0u; key < 4u * BAND; key++) {
            if key < own_keys {
                pool[own + key * params.head_size] = matrix[key];
            }
        }
        keep_inputs(state + params.value_heads * matrix_size, first_row, end - first_row);
    }
}
