from rollbook.reports.evidence.folder import claim_folder as claim_folder
