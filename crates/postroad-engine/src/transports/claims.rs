//! The claim check: a large body stays in an object store, and its frame has the header `NAME SIZE`.

use postroad_brokers::{Frame, Trouble};
use postroad_core::store::NO_OBJECT;
use postroad_core::{MessageId, limits};

use super::endpoint::Opened;
use crate::Delivery;
use crate::context::Context;

const CLAIM: &str = "postroad-claim";
/// A format may wrap the largest body in base64, twice.
const LARGEST: u64 = 2 * limits::BODY_BYTES as u64;

pub(super) async fn leave(
    context: &Context,
    endpoint: &Opened,
    delivery: &Delivery,
    mut frame: Frame,
) -> Result<Frame, Trouble> {
    frame.headers.remove(CLAIM);
    if let Some((location, _)) = endpoint.claims.as_ref().filter(|(_, bytes)| frame.body.len() > *bytes) {
        let name = MessageId::derive(&["claim", delivery.queue(), &delivery.id().to_string()]).to_string();
        frame.headers.insert(CLAIM.into(), format!("{name} {}", frame.body.len()));
        // Some brokers take no empty body.
        let put = context.wiring.events.objects.put(
            location,
            &name,
            std::mem::replace(&mut frame.body, b"{}".into()),
        );
        endpoint.timed(async { put.await.map_err(|why| away(location, &why)) }).await?;
    }
    Ok(frame)
}

/// The frame with its body, if it has a claim. Any trouble but an outage is the frame's own.
pub(super) async fn redeem(
    context: &Context,
    endpoint: &Opened,
    frame: &Frame,
) -> Result<Option<Frame>, Trouble> {
    let Some(claim) = frame.headers.get(CLAIM) else { return Ok(None) };
    let lacking = || Trouble::refused("its body was left with a claim check, and the listener has none");
    let (location, _) = endpoint.claims.as_ref().ok_or_else(lacking)?;
    let read = |(name, size): (&str, &str)| Some((name.parse::<MessageId>().ok()?, size.parse().ok()?));
    let read = claim.split_once(' ').and_then(read).filter(|(_, size)| (1..=LARGEST).contains(size));
    let (name, size) = read.ok_or_else(|| Trouble::refused(format!("its {CLAIM} is damaged")))?;
    let get = async {
        match context.wiring.events.objects.get(location, &name.to_string(), 0..size).await {
            Ok(body) if body.len() as u64 == size => Ok(body),
            Err(why) if !why.starts_with(NO_OBJECT) => Err(away(location, &why)),
            _ => Err(Trouble::refused(format!("its body of {size} bytes is not at {location}/{name}"))),
        }
    };
    let mut frame = frame.clone();
    frame.headers.remove(CLAIM);
    frame.body = endpoint.timed(get).await?;
    Ok(Some(frame))
}

fn away(location: &str, why: &str) -> Trouble {
    Trouble::away(format!("the claim check at {location} failed: {why}"))
}
