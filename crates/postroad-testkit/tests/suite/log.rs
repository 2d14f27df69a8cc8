//! What Postroad logs and traces on the thread of one test.
//!
//! There is one subscriber for the process. With one for each thread, `tracing` panics when SQLite's worker closes a span.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::LazyLock;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tracing_subscriber::filter::{LevelFilter, dynamic_filter_fn};
use tracing_subscriber::prelude::*;

thread_local! {
    static LOG: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) };
    static TRACES: Cell<bool> = const { Cell::new(false) };
}

static SPANS: LazyLock<InMemorySpanExporter> = LazyLock::new(|| {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("test")))
        .with(tracing_subscriber::fmt::layer().with_writer(|| ThisThread).with_filter(LevelFilter::WARN))
        .with(dynamic_filter_fn(|about, _| *about.level() <= LevelFilter::WARN || TRACES.get()))
        .init();
    tracing::callsite::rebuild_interest_cache();
    exporter
});

struct ThisThread;

impl io::Write for ThisThread {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.iter_mut().for_each(|log| log.extend(bytes)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines since this thread last asked. The first call only begins to keep them.
pub fn take() -> Vec<String> {
    LazyLock::force(&SPANS);
    let log = LOG.replace(Some(Vec::new())).unwrap_or_default();
    String::from_utf8(log).unwrap().lines().map(Into::into).collect()
}

/// Until it is dropped, this thread's spans are recorded.
pub struct Tracer {
    earlier: usize,
}

impl Tracer {
    pub fn install() -> Self {
        take();
        TRACES.set(true);
        Self { earlier: SPANS.get_finished_spans().unwrap().len() }
    }

    /// Those that have ended.
    pub fn spans(&self) -> Vec<SpanData> {
        let here = std::thread::current().name().map(String::from);
        let all = SPANS.get_finished_spans().unwrap().into_iter().skip(self.earlier);
        all.filter(|span| attribute(span, "thread.name") == here).collect()
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        TRACES.set(false);
    }
}

pub fn attribute(span: &SpanData, key: &str) -> Option<String> {
    span.attributes.iter().find(|pair| pair.key.as_str() == key).map(|pair| pair.value.to_string())
}
