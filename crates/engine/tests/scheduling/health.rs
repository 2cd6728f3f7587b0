//! An engine that panics, and one that is stuck or only slow.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use shohin_backend::KvTypes;
use shohin_engine::*;
use shohin_testkit::TinyModel;

use crate::harness::{self, Harness, Setup, request, text};

/// How the request ended, with its tokens.
fn ask(engine: &Engine, request: Request) -> impl FnOnce() -> Result<Vec<Token>> + use<> {
    let (sender, events) = mpsc::channel();
    let ticket = engine.submit(request, move |event| _ = sender.send(event)).unwrap();
    move || {
        let _ticket = ticket;
        let mut tokens = Vec::new();
        loop {
            match events.recv().unwrap() {
                Event::Token(token) => tokens.push(token.id),
                Event::Done(_) => return Ok(tokens),
                Event::Failed(error) => return Err(error),
                _ => {}
            }
        }
    }
}

#[test]
fn a_panic_fails_the_running_requests_and_the_next_is_served() {
    let expected = Harness::new(Setup::default()).run(request(&text(0, 50), 10)).tokens();
    // The third step panics between running its rows and accepting them.
    let mut steps = 0;
    let cost = Box::new(move |_| {
        steps += 1;
        assert!(steps != 3, "a planted fault");
        1.0
    });
    let Harness { scheduler, handle, .. } = Harness::new(Setup { cost, parallel: 1, ..Setup::default() });
    let engine = Engine::start((scheduler, handle), drop).unwrap();
    let [running, waiting] = [(); 2].map(|()| ask(&engine, request(&text(0, 50), 10)));
    assert!(running().unwrap_err().to_string().contains("internal error"));
    assert_eq!(waiting().unwrap(), expected);
    assert_eq!(ask(&engine, request(&text(0, 50), 10))().unwrap(), expected);
    assert!(engine.check_health().is_ok());
}

/// An engine with `layers` layers, on a clock that advances by `tick` seconds each time it is read.
fn engine_on(seconds: Arc<AtomicU64>, tick: u64, layers: usize) -> Engine {
    let file = TinyModel { layers, ..TinyModel::narrow() }.gguf();
    let model = harness::load(&file, None, KvTypes::default(), 512, 256);
    let vocabulary = Vocabulary::read(&file.metadata, TinyModel::VOCABULARY).unwrap();
    let capacity = Capacity {
        parallel: 1,
        queue: 1,
        budget: Budget::new(1 << 30),
        prefix_caching: true,
        chat_snapshots: 0,
    };
    let clock = Clock::new(move || Duration::from_secs(seconds.fetch_add(tick, Ordering::Relaxed)));
    Engine::start(Scheduler::new(model, vocabulary, Drafters::default(), capacity, clock), drop).unwrap()
}

/// Holds the engine's thread in its first token's event, while `look` runs.
fn while_stuck<T>(engine: &Engine, look: impl FnOnce() -> T) -> T {
    let (stuck, is_stuck) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    let hold = move |event| {
        if let Event::Token(_) = event {
            stuck.send(()).unwrap();
            let _ = released.recv();
        }
    };
    let _ticket = engine.submit(request(&[1], 1), hold).unwrap();
    is_stuck.recv().unwrap();
    let seen = look();
    drop(release);
    seen
}

#[test]
fn health_fails_only_while_there_is_work_that_is_not_advancing() {
    let seconds = Arc::<AtomicU64>::default();
    let engine = engine_on(seconds.clone(), 0, 2);
    let health_after = |more: u64| {
        seconds.fetch_add(more, Ordering::Relaxed);
        engine.check_health().map_err(|error| error.to_string())
    };
    assert_eq!(health_after(1000), Ok(()));
    let stalled = Err("the engine has work and has not advanced for 30 seconds".to_owned());
    assert_eq!(while_stuck(&engine, || [15, 15].map(health_after)), [Ok(()), stalled]);
    ask(&engine, request(&[1], 1))().unwrap();
    assert_eq!(health_after(0), Ok(()));
}

#[test]
fn a_long_step_is_healthy_while_its_layers_advance() {
    let seconds = Arc::<AtomicU64>::default();
    let engine = engine_on(seconds.clone(), 1, 40);
    assert!(while_stuck(&engine, || engine.check_health()).is_ok());
    assert!(seconds.load(Ordering::Relaxed) > 40);
}
