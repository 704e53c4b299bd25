-- A history as the first version stored it. Never edit this.
BEGIN TRANSACTION;
CREATE TABLE moorage_pods (
	uid TEXT NOT NULL, 
	scheduler TEXT NOT NULL, 
	namespace TEXT NOT NULL, 
	pod TEXT NOT NULL, 
	job TEXT NOT NULL, 
	job_uid TEXT NOT NULL, 
	queue TEXT NOT NULL, 
	user TEXT NOT NULL, 
	requests TEXT NOT NULL, 
	node TEXT NOT NULL, 
	outcome TEXT NOT NULL, 
	displaced_by TEXT NOT NULL, 
	reason TEXT NOT NULL, 
	priority BIGINT NOT NULL, 
	created DOUBLE NOT NULL, 
	time_limit DOUBLE, 
	started DOUBLE, 
	ended DOUBLE, 
	evicted DOUBLE, 
	PRIMARY KEY (uid)
);
INSERT INTO "moorage_pods" VALUES('uid-0','moorage','ml','ml/g-0','ml/g','','root.a','ann','{"cpu":500,"memory":2147483648,"nvidia.com/gpu":1}','n0','evicted','ml/urgent','it is over its guarantee',0,1767571200.0,NULL,1767571300.0,1767572230.0,1767572200.0);
INSERT INTO "moorage_pods" VALUES('uid-1','moorage','ml','ml/g-1','ml/g','','root.a','ann','{"cpu":500,"memory":2147483648,"nvidia.com/gpu":1}','n1','evicted','ml/urgent','it is over its guarantee',0,1767571200.0,NULL,1767571300.0,1767572230.0,1767572200.0);
INSERT INTO "moorage_pods" VALUES('uid-2','moorage','ml','ml/g-2','ml/g','','root.a','ann','{"cpu":500,"memory":2147483648,"nvidia.com/gpu":1}','n1','succeeded','','',0,1767572201.0,NULL,1767572730.0,1767573730.0,NULL);
INSERT INTO "moorage_pods" VALUES('uid-3','moorage','ml','ml/g-3','ml/g','','root.a','ann','{"cpu":500,"memory":2147483648,"nvidia.com/gpu":1}','n1','succeeded','','',0,1767572201.0,NULL,1767572730.0,1767573730.0,NULL);
INSERT INTO "moorage_pods" VALUES('uid-4','moorage','ml','ml/urgent','ml/urgent','uid-4','root.a','nobody','{"cpu":500,"memory":2147483648,"nvidia.com/gpu":2}','n1','succeeded','','',5,1767572190.0,600.0,1767572230.0,1767572730.0,NULL);
INSERT INTO "moorage_pods" VALUES('uid-5','moorage','ml','ml/g-0','ml/g','','root.a','ann','{"cpu":500,"memory":2147483648,"nvidia.com/gpu":1}','','','','',0,1767591200.0,NULL,NULL,NULL,NULL);
INSERT INTO "moorage_pods" VALUES('uid-6','moorage','ml','ml/g-1','ml/g','','root.a','ann','{"cpu":500,"memory":2147483648,"nvidia.com/gpu":1}','','','','',0,1767591200.0,NULL,NULL,NULL,NULL);
CREATE TABLE moorage_schedulers (
	name TEXT NOT NULL, 
	seen DOUBLE NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "moorage_schedulers" VALUES('moorage',1767607200.0);
CREATE TABLE moorage_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT moorage_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "moorage_version" VALUES('1');
CREATE INDEX moorage_pods_job ON moorage_pods (job);
CREATE INDEX moorage_pods_pod ON moorage_pods (pod);
CREATE INDEX moorage_pods_created ON moorage_pods (created);
CREATE INDEX moorage_pods_ended ON moorage_pods (ended);
COMMIT;
