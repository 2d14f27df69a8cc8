//! What Postroad logs on the thread of one test.

use std::cell::RefCell;
use std::io;
use std::sync::Once;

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

/// The lines since this thread last asked. The first call only begins to keep them.
pub fn take() -> Vec<String> {
    static LISTEN: Once = Once::new();
    LISTEN.call_once(|| {
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(|| ThisThread).init();
        tracing::callsite::rebuild_interest_cache();
    });
    let log = LOG.replace(Some(Vec::new())).unwrap_or_default();
    String::from_utf8(log).unwrap().lines().map(Into::into).collect()
}
