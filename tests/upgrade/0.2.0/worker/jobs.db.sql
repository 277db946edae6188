PRAGMA application_id = 0;
PRAGMA user_version = 0;
BEGIN TRANSACTION;
CREATE TABLE jobs (job_id TEXT PRIMARY KEY, record TEXT NOT NULL);
INSERT INTO "jobs" VALUES('0x4d003bcee0d90cfac7fbd3a159fc5dbda81d870d5bbf552b17960ad39808d37a','{"format":1,"resumes":0,"result":"{\"saved\": 1}","completion_tok":7}');
COMMIT;
