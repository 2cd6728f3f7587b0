//! Recent responses, for the requests that refer to them. They are kept in memory only.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// For all keys together. Each has an equal share, so that none can push out another's responses.
const MAX_BYTES: usize = 64 << 20;
/// About what an entry takes apart from its text.
const ENTRY_BYTES: usize = 256;

/// A response, and its turn of the chat. All is kept as JSON text, which takes far less memory than values.
pub struct StoredResponse {
    /// The response that it went on from.
    pub previous: Option<String>,
    /// A list of the request's own input items.
    pub input: String,
    pub output: Vec<String>,
    /// The response, with an empty `output`.
    pub head: String,
}

/// The responses of each API key.
pub struct ResponseStore(Vec<Mutex<Responses>>);

/// The responses of one key. The one that was used least recently goes first.
#[derive(Default)]
pub struct Responses {
    limit: usize,
    bytes: usize,
    /// Each with the time of its last use.
    by_id: HashMap<String, (u64, Arc<StoredResponse>)>,
    by_last_use: BTreeMap<u64, String>,
    clock: u64,
}

impl ResponseStore {
    pub fn new(keys: usize) -> Self {
        let keys = keys.max(1);
        Self(
            (0..keys)
                .map(|_| Mutex::new(Responses { limit: MAX_BYTES / keys, ..Responses::default() }))
                .collect(),
        )
    }

    pub fn of_key(&self, index: usize) -> MutexGuard<'_, Responses> {
        self.0[index].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StoredResponse {
    pub fn bytes(&self) -> usize {
        ENTRY_BYTES + self.input.len() + self.head.len() + self.output.iter().map(String::len).sum::<usize>()
    }
}

impl Responses {
    /// Keeps `response`, unless it is larger than the key's whole share.
    pub fn insert(&mut self, id: String, response: Arc<StoredResponse>) {
        if response.bytes() > self.limit {
            log::warn!("a response of {} MiB is too large to be stored", response.bytes() >> 20);
            return;
        }
        self.bytes += response.bytes();
        self.clock += 1;
        self.by_last_use.insert(self.clock, id.clone());
        self.by_id.insert(id, (self.clock, response));
        while self.bytes > self.limit
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.remove(&oldest);
        }
    }

    /// Finds a response, which counts as a use of it.
    pub fn get(&mut self, id: &str) -> Option<Arc<StoredResponse>> {
        let response = self.remove(id)?;
        self.insert(id.to_owned(), response.clone());
        Some(response)
    }

    pub fn remove(&mut self, id: &str) -> Option<Arc<StoredResponse>> {
        let (last_use, response) = self.by_id.remove(id)?;
        self.by_last_use.remove(&last_use);
        self.bytes -= response.bytes();
        Some(response)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn response(mebibytes: usize) -> Arc<StoredResponse> {
        let input = " ".repeat(mebibytes << 20);
        Arc::new(StoredResponse { previous: None, input, output: Vec::new(), head: String::new() })
    }

    #[test]
    fn a_key_pushes_out_only_its_own_least_recently_used_responses() {
        let store = ResponseStore::new(2);
        store.of_key(1).insert("theirs".to_owned(), response(1));
        let mut own = store.of_key(0);
        for id in ["first", "second", "third"] {
            own.insert(id.to_owned(), response(10));
        }
        assert!(own.get("first").is_some() && own.get("theirs").is_none());
        own.insert("fourth".to_owned(), response(10));
        own.insert("huge".to_owned(), response(33));

        let kept = ["first", "second", "third", "fourth", "huge"].map(|id| own.get(id).is_some());
        assert_eq!(kept, [true, false, true, true, false]);
        assert!(store.of_key(1).get("theirs").is_some());
    }
}
