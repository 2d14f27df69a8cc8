drop view postroad_views;
drop table postroad_streams;
drop table postroad_events;
drop table postroad_event_ids;
drop table postroad_segments;
drop table postroad_extents;
drop table postroad_readers;
drop table postroad_documents;
