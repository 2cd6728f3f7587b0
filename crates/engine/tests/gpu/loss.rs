//! A device that fails in the middle of an answer.

use std::sync::mpsc;

use shohin_backend::{Backend, KvTypes};
use shohin_cpu::Cpu;
use shohin_engine::*;
use shohin_testkit::TinyModel;

use crate::common::device::open_gpu;
use crate::common::load_on;

fn scheduler(backend: impl Backend) -> (Scheduler, Intake) {
    let file = TinyModel::narrow().gguf().open().unwrap();
    let language = Language::read(&file.metadata, TinyModel::VOCABULARY).unwrap();
    let capacity =
        Capacity { parallel: 2, queue: 9, kv_bytes: 1 << 30, keeps_prefixes: true, chat_snapshots: 0 };
    Scheduler::new(
        load_on(backend, &file, KvTypes::default()),
        language,
        Drafters::default(),
        capacity,
        Clock::default(),
    )
}

/// The tokens that came, and how it ended.
fn ask(engine: &Engine, mut on_token: impl FnMut() + Send + 'static) -> Result<(usize, Result<Summary>)> {
    let request = Request { max_tokens: Some(20), ignore_end: true, ..engine.request(vec![1, 2, 3]) };
    let ((sender, end), mut tokens) = (mpsc::channel(), 0);
    let _ticket = engine.submit(request, move |event| match event {
        Event::Token(_) => (tokens, ()) = (tokens + 1, on_token()),
        Event::Done(summary) => sender.send((tokens, Ok(summary))).unwrap(),
        Event::Failed(error) => sender.send((tokens, Err(error))).unwrap(),
        _ => {}
    })?;
    end.recv().map_err(|_| Error::Stopped)
}

/// An engine whose GPU was lost after one token.
fn bereft(standby: Option<Standby>) -> Engine {
    let gpu = open_gpu();
    let engine = Engine::start(scheduler(gpu.sibling()), Sampling::default(), standby).unwrap();
    let (tokens, end) = ask(&engine, move || gpu.abandon("it fell off the bus")).unwrap();
    assert_eq!(
        (tokens, end.unwrap_err().to_string().as_str()),
        (1, "the GPU has failed: it fell off the bus")
    );
    engine
}

#[test]
#[ignore = "needs a GPU"]
fn the_request_fails_and_later_ones_go_to_the_standby() {
    let engine = bereft(Some(Box::new(|| Some(scheduler(Cpu::new(None, 1).unwrap())))));
    while engine.info().device_name != shohin_cpu::NAME {
        assert!(engine.is_running());
        std::thread::yield_now();
    }
    assert!(matches!(ask(&engine, || ()), Ok((20, Ok(_)))));
}

#[test]
#[ignore = "needs a GPU"]
fn with_no_standby_they_are_told_why_not() {
    let engine = bereft(None);
    while engine.is_running() {
        std::thread::yield_now();
    }
    assert!(ask(&engine, || ()).unwrap_err().to_string().contains("fell off the bus; start again"));
}
