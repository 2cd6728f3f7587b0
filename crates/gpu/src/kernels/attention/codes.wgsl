// Writes the codes of one token, one after another.

var<private> next_word: u32;
var<private> pending: u32;
var<private> pending_bits: u32;

fn start_codes(half: Half, channel: u32) {
    next_word = channel * half.bits / 32u;
    pending = 0u;
    pending_bits = 0u;
}

fn put_code(half: Half, token: u32, code: u32) {
    pending |= code << pending_bits;
    pending_bits += half.bits;
    if pending_bits >= 32u {
        pool[word_place(half, token, next_word)] = pending;
        next_word++;
        pending_bits -= 32u;
        pending = code >> (half.bits - pending_bits);
    }
}
