// Encodes one panel of a full page as KVarN, in the CPU's way: it is scaled until its terms and its lanes all vary alike, and
// then each term is rounded between its own extremes. The table has each page's open and sealed form.

struct Params { open_keys: vec4<u32>, open_values: vec4<u32>, keys: vec4<u32>, values: vec4<u32>, entries: u32, head_size: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read_write> pool: array<u32>;

const ROUNDS = 16u;
// These keep a scale within what f16 holds to its full precision.
const LEAST_SCALE = 1.0f / 1024.0;
const MOST_SCALE = 16384.0f;

var<private> exact: Half;
var<private> first_channel: u32;

// One number from each thread, for all to read.
var<workgroup> shown: array<f32, THREADS>;
// Each term's zero, and the inverse of its step.
var<workgroup> grids: array<vec2<f32>, THREADS>;

fn show(value: f32) {
    workgroupBarrier();
    shown[thread] = value;
    workgroupBarrier();
}

fn number(term: u32, lane: u32) -> f32 {
    let channel = first_channel + select(lane, term, exact.is_keys);
    return unpack_half(pool[word_place(exact, select(term, lane, exact.is_keys), channel / 2u)], channel);
}

// Of the thread's term or lane, with each of the `count` that cross it divided by its thread's `scale`.
fn deviation(of_term: bool, own: u32, count: u32, scale: f32) -> f32 {
    show(1.0 / scale);
    var sum = 0.0;
    var squares = 0.0;
    for (var other = 0u; other < count; other++) {
        let value = number(select(other, own, of_term), select(own, other, of_term)) * shown[other];
        sum += value;
        squares = fma(value, value, squares);
    }
    return sqrt(max(fma(-sum, sum / f32(count), squares), 0.0) / f32(count - 1u));
}

// The largest of the first `count` threads' values over the smallest.
fn spread(value: f32, count: u32) -> f32 {
    show(value);
    var most = 0.0;
    var least = -LOWEST;
    for (var other = 0u; other < count; other++) {
        most = max(most, shown[other]);
        least = min(least, shown[other]);
    }
    return most / max(least, 1e-8);
}

// The scale of the thread's lane, from the round in which the deviations were most alike.
fn balance(terms: u32, lanes: u32) -> f32 {
    var term_scale = 1.0;
    var lane_scale = 1.0;
    var best = 1.0;
    var least_spread = -LOWEST;
    for (var turn = 0u; turn <= ROUNDS; turn++) {
        let of_term = deviation(true, thread % terms, lanes, lane_scale);
        if turn > 0u {
            term_scale = min(max(of_term, LEAST_SCALE), MOST_SCALE);
        }
        let of_lane = deviation(false, thread % lanes, terms, term_scale);
        let both = spread(of_term / term_scale, terms) + spread(of_lane / lane_scale, lanes);
        if both <= least_spread {
            best = lane_scale;
            least_spread = both;
        }
        lane_scale = min(max(of_lane, LEAST_SCALE), MOST_SCALE);
    }
    return best;
}

fn as_stored(value: f32) -> f32 {
    return unpack_half(pack_halves(vec2(value)), 0u);
}

// Codes are chosen against the scales as they will be read back, not as they were worked out.
fn encode(sealed: Half, panel: u32) {
    let channels = min(params.head_size, TILE_CHANNELS);
    let terms = select(PAGE_TOKENS, channels, sealed.is_keys);
    let lanes = select(channels, PAGE_TOKENS, sealed.is_keys);
    let lane_scale = as_stored(balance(terms, lanes));
    show(lane_scale);
    if thread < lanes / 2u {
        let two = vec2(shown[2u * thread], shown[2u * thread + 1u]);
        pool[first_lane_scale(sealed) + panel * lanes / 2u + thread] = pack_halves(two);
    }
    show(1.0 / lane_scale);
    let top = f32((1u << sealed.bits) - 1u);
    if thread < terms {
        var lowest = -LOWEST;
        var highest = LOWEST;
        for (var lane = 0u; lane < lanes; lane++) {
            let balanced = number(thread, lane) * shown[lane];
            lowest = min(lowest, balanced);
            highest = max(highest, balanced);
        }
        let zero = as_stored(lowest);
        let size = as_stored((highest - zero) / top);
        pool[first_scale(sealed) + panel * terms + thread] = pack_halves(vec2(size, zero));
        grids[thread] = vec2(zero, select(0.0, 1.0 / size, size > 0.0));
    }
    workgroupBarrier();
    start_codes(sealed, first_channel);
    for (var channel = 0u; channel < channels; channel++) {
        let term = select(thread, channel, sealed.is_keys);
        let lane = select(channel, thread, sealed.is_keys);
        let code = round(fma(number(term, lane), shown[lane], -grids[term].x) * grids[term].y);
        put_code(sealed, thread, u32(min(max(code, 0.0), top)));
    }
}

fn run() {
    let kv_head = group.x / 2u;
    let is_keys = group.x % 2u == 0u;
    let entry = params.entries + 2u * group.z;
    exact = half_of(select(params.open_values, params.open_keys, is_keys), is_keys, table[entry], kv_head);
    first_channel = group.y * TILE_CHANNELS;
    let sealed = half_of(select(params.values, params.keys, is_keys), is_keys, table[entry + 1u], kv_head);
    if sealed.is_tiled {
        encode(sealed, group.y);
    } else if group.y == 0u {
        let len = select(params.values.w - params.values.z, params.values.z, is_keys);
        for (var i = thread; i < len; i += THREADS) {
            pool[sealed.first + i] = pool[exact.first + i];
        }
    }
}
