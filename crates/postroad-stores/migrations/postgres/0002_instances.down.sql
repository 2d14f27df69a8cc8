drop table postroad.parked, postroad.correlations, postroad.pages, postroad.finished, postroad.instances,
    postroad.definitions;
