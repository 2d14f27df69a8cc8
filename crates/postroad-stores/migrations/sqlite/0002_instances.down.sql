drop table postroad_parked;
drop table postroad_correlations;
drop table postroad_pages;
drop table postroad_finished;
drop table postroad_instances;
drop table postroad_definitions;
