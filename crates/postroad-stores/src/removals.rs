//! What a store says to those who wait for a message that it removes.

use postroad_core::store::Effects;
use postroad_core::{Asker, MessageId, Meta, Unanswered};

pub(crate) fn tell(
    id: MessageId,
    meta: Option<&str>,
    tenant: Option<&str>,
    ran: bool,
    reason: &str,
    told: &mut Effects,
) {
    if let Some(asker) = Meta::decode(meta).ok().and_then(|meta| Asker::of(id, &meta, tenant)) {
        asker.answer(Err(Unanswered { why: format!("was {reason}"), ran }), told);
    }
}
