//! What Postroad logs on the thread of one test.

use std::cell::RefCell;
use std::io;
use std::sync::Once;

use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, registry::LookupSpan};

thread_local!(static LOG: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) });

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

pub fn layer<S: tracing::Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    tracing_subscriber::fmt::layer().with_writer(|| ThisThread).with_filter(LevelFilter::WARN)
}

/// The lines since this thread last asked. The first call only begins to keep them.
pub fn take() -> Vec<String> {
    static LISTEN: Once = Once::new();
    LISTEN.call_once(|| {
        tracing_subscriber::registry().with(layer()).init();
        tracing::callsite::rebuild_interest_cache();
    });
    let log = LOG.replace(Some(Vec::new())).unwrap_or_default();
    String::from_utf8(log).unwrap().lines().map(Into::into).collect()
}
