//! A device that fails in the middle of an answer.

#[path = "../../engine/tests/common/device.rs"]
mod device;

use std::sync::mpsc;

use shohin_backend::Backend;
use shohin_cpu::Cpu;
use shohin_engine::*;
use shohin_runtime::{Failover, Standby};
use shohin_testkit::TinyModel;

use self::device::open_gpu;

fn scheduler(backend: impl Backend) -> (Scheduler, SchedulerHandle) {
    let file = TinyModel::narrow().gguf().open().unwrap();
    let vocabulary = Vocabulary::read(&file.metadata, TinyModel::VOCABULARY).unwrap();
    let capacity = Capacity {
        parallel: 2,
        queue: 9,
        budget: Budget::new(1 << 30),
        prefix_caching: true,
        chat_snapshots: 0,
    };
    Scheduler::new(
        ModelLoader::new(&file).unwrap().load(backend, 512, 256).unwrap(),
        vocabulary,
        Drafters::default(),
        capacity,
        Clock::default(),
    )
}

/// The tokens that came, and how it ended.
fn ask(engine: &Failover, mut on_token: impl FnMut() + Send + 'static) -> Result<(usize, Result<Summary>)> {
    let generation = Generation { max_tokens: Some(20), ignore_end: true, ..Generation::default() };
    let ((sender, end), mut tokens) = (mpsc::channel(), 0);
    let ticket = engine.current().submit(Request::new(vec![1, 2, 3], generation), move |event| match event {
        Event::Token(_) => (tokens, ()) = (tokens + 1, on_token()),
        Event::Done(summary) => sender.send((tokens, Ok(summary))).unwrap(),
        Event::Failed(error) => sender.send((tokens, Err(error))).unwrap(),
        _ => {}
    });
    let _ticket = ticket.map_err(|error| engine.explain(error))?;
    end.recv().map_err(|_| Error::Stopped)
}

/// An engine whose GPU was lost after one token.
fn engine_that_lost_its_gpu(standby: Option<Standby>) -> Failover {
    let gpu = open_gpu();
    let engine = Failover::start(scheduler(gpu.sibling()), standby).unwrap();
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
    let engine = engine_that_lost_its_gpu(Some(Box::new(|| Some(scheduler(Cpu::new(None, 1).unwrap())))));
    let is_on_cpu = || engine.current().info().device_name == shohin_cpu::NAME;
    while !is_on_cpu() {
        assert!(engine.current().is_running() || is_on_cpu());
        std::thread::yield_now();
    }
    assert!(matches!(ask(&engine, || ()), Ok((20, Ok(_)))));
}

#[test]
#[ignore = "needs a GPU"]
fn with_no_standby_they_are_told_why_not() {
    let engine = engine_that_lost_its_gpu(None);
    while engine.current().is_running() {
        std::thread::yield_now();
    }
    assert!(ask(&engine, || ()).unwrap_err().to_string().contains("fell off the bus; start again"));
}
