"""A link's ends at this site, whichever site's route file names the link."""
