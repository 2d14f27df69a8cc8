drop function postroad.refresh, postroad.shadow, postroad.lock_reader, postroad.place, postroad.unplaced, postroad.head;
drop view postroad.views;
drop table postroad.streams, postroad.events, postroad.event_ids, postroad.segments, postroad.extents,
    postroad.readers, postroad.documents;
