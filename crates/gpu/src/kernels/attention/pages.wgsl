// One side of one head of one page: its keys or its values.
//
// A token is a run of words, filled with its channels' codes from the low bit up. Keys lie word by word and values token by
// token, so that neighbouring threads read neighbouring words. After the codes come f16 numbers:
// - for q8_0 and q4_0, each token's scales, one for 32 channels;
// - for KVarN, each term's step and zero, and then each lane's scale, panel by panel.

const PAGE_TOKENS = 128u;
const TILE_CHANNELS = 128u;

struct Half { first: u32, bits: u32, is_tiled: bool, is_keys: bool }

// A `form` is the width of the codes, whether they are tiled, where they start in a head, and the size of a head.
fn half_of(form: vec4<u32>, is_keys: bool, page: u32, kv_head: u32) -> Half {
    return Half(page + kv_head * form.w + form.z, form.x, form.y == 1u, is_keys);
}

fn token_words(half: Half) -> u32 {
    return params.head_size * half.bits / 32u;
}

fn word_place(half: Half, token: u32, word: u32) -> u32 {
    return half.first + select(token * token_words(half) + word, word * PAGE_TOKENS + token, half.is_keys);
}

fn first_scale(half: Half) -> u32 {
    return half.first + PAGE_TOKENS * token_words(half);
}

// In a tile: the number of a token among the terms or lanes of all panels.
fn token_in_panels(token: u32, channel: u32) -> u32 {
    return channel / TILE_CHANNELS * PAGE_TOKENS + token;
}

fn first_lane_scale(half: Half) -> u32 {
    let panels = divide_up(params.head_size, TILE_CHANNELS);
    return first_scale(half) + select(panels * PAGE_TOKENS, params.head_size, half.is_keys);
}
